import pytest

from sidecar.simulation.engine import Profile
from tests.support import continuing_models, real_ollama
from tests.support.process import Sidecar
from tests.support.upstream import ScriptedOllama


@pytest.fixture
async def ollama():
    """The simulated Ollama: a token every 10 ms, and no time for anything else."""
    async with ScriptedOllama(Profile(prompt_rate=1e9, output_rate=100, load_seconds=0)) as upstream:
        yield upstream


@pytest.fixture
async def start(tmp_path, ollama):
    """Starts the real `serve` command with a configuration, in front of `ollama` unless told otherwise."""
    started = []

    async def start(config="{}", upstream=None, **options):
        folder = options.pop("folder", None) or tmp_path / f"sidecar{len(started)}"
        started.append(Sidecar(folder, config, upstream or ollama.url, **options))
        return await started[-1].start()

    yield start
    for sidecar in started:
        await sidecar.close()
    assert [line for sidecar in started for line in sidecar.log if line["event"] == "internal error"] == []


@pytest.fixture(scope="session")
def real():
    """A real Ollama with small models. Mark its tests `xdist_group("real")`, so that they share one."""
    with real_ollama.RealOllama() as server:
        continuing_models.make(server)
        yield server
