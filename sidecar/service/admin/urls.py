"""The admin paths, apart from their handlers so that the terminal commands need not import aiohttp."""

STATUS = "/api/v1/admin/rate-limit/status"
RELOAD = "/api/v1/admin/reload"
REQUESTS = "/api/v1/admin/requests"
PAUSES = "/api/v1/admin/pauses"
HEALTH = "/sidecar/health"
VIEW = "/sidecar/view"
