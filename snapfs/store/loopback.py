"""Which hosts are this machine itself, so that plain HTTP to them crosses no network."""


def is_loopback(host: str) -> bool:
    from ipaddress import ip_address  # It is slow to load, and TLS or a folder doesn't need it.

    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
