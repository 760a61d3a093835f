"""Those who wait for the GPU: their order, the pace of their starts, and whom they wait for."""
