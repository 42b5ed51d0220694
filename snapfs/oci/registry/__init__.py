"""Pulling an image from a registry, as the OCI distribution specification describes.

    reference    The name of an image, docker://HOST/NAME:TAG.
    pull         One image: its manifest first, and the rest only on demand.
    downloads    Its layers, which can be read while they arrive.
    session      Requests to one repository, and what its refusals mean.
    tries        When to ask again, and when to give up.
    auth         The answers to a registry's challenges: a password or a token.
    credentials  What `docker login` and `podman login` have stored.
    transport    Connections, proxies, certificates and redirects.

This file imports none of them, because a restore may need `reference` alone.
"""
