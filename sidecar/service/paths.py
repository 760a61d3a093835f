"""The admin paths, apart from their handlers so that the terminal commands need not import aiohttp."""

STATUS = "/api/v1/admin/rate-limit/status"
REQUESTS = "/api/v1/admin/requests"
