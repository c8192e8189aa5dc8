"""The HTTP clients' own errors for a lost connection or a timeout, which derive from none of Python's."""

NETWORK_ERRORS = (
    ("aiohttp", "ClientConnectionError"),
    ("botocore", "ConnectionError"),
    ("botocore", "HTTPClientError"),
    ("httpx", "NetworkError"),
    ("httpx", "TimeoutException"),
    ("httpx2", "NetworkError"),
    ("httpx2", "TimeoutException"),
    ("requests", "ConnectionError"),
    ("requests", "Timeout"),
    ("urllib3", "ProtocolError"),
    ("urllib3", "TimeoutError"),
)
