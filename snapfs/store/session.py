"""A botocore session in which all clients, including STS's, use snapfs's profile and CA bundle."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import botocore.loaders
import botocore.session
from botocore.config import Config
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.credentials import Credentials, ProcessProvider, ReadOnlyCredentials

from snapfs.store import tls
from snapfs.store.program import CredentialProcess
from snapfs.store.signature import Keys

if TYPE_CHECKING:
    import ssl

# The timeout for STS and SSO, which normally answer within a second. By default botocore would make
# five attempts and wait a minute for each.
CREDENTIALS_TIMEOUT = 10.0

# Loading botocore's service model for S3 takes longer than the requests of most commands, so all
# stores share one loader.
_LOADER = botocore.loaders.create_loader()


class Session(botocore.session.Session):
    def __init__(self, profile: str, region: str | None, program: CredentialProcess) -> None:
        """With a `profile`, botocore ignores keys in the environment."""
        super().__init__(profile=profile or None)
        self._has_own_profile = bool(profile)
        self.register_component("data_loader", _LOADER)
        if region:
            self.set_config_variable("region", region)
        self.set_default_client_config(
            Config(
                connect_timeout=CREDENTIALS_TIMEOUT,
                read_timeout=CREDENTIALS_TIMEOUT,
                retries={"total_max_attempts": 1, "mode": "standard"},
            )
        )
        own_bundle = self.get_scoped_config().get("ca_bundle") if profile else None
        self.ca_bundle: str | None = own_bundle or self.get_config_variable("ca_bundle")
        self._run_with(program)

    def create_client(self, service_name: str, *args: Any, **options: Any) -> Any:
        if self._has_own_profile and not options.get("endpoint_url"):
            # botocore prefers AWS_ENDPOINT_URL to the profile's endpoint, but that variable may be
            # meant for the workload.
            options["endpoint_url"] = ConfiguredEndpointProvider(
                self.full_config, self.get_scoped_config(), service_name, environ={}
            ).provide()
        options["verify"] = True
        client: Any = super().create_client(service_name, *args, **options)
        if not client.meta.region_name:
            # STS at a custom endpoint has no default region, so give it S3's default.
            options["region_name"] = "us-east-1"
            client = super().create_client(service_name, *args, **options)
        # botocore's `verify` option takes one file, so it can't name a folder or OpenSSL's
        # defaults. Give its connections our own TLS context instead.
        client._endpoint.http_session._setup_ssl_cert = self._set_tls_context
        return client

    def sign_with(self, keys: Callable[[], Keys]) -> None:
        """Take the keys of each request from `keys`, in place of botocore's sources."""
        supplied: Any = Credentials("", "")
        supplied.get_frozen_credentials = lambda: ReadOnlyCredentials(*keys())
        self._credentials = supplied

    def _run_with(self, program: CredentialProcess) -> None:
        """Let `program` run the credential_process of the profile, and of a role's source."""
        run: Any = program.run
        sources = self.get_component("credential_provider")
        sources.get_provider("custom-process")._popen = run
        builder = sources.get_provider("assume-role")._profile_provider_builder
        builder._create_process_provider = lambda profile_name: ProcessProvider(
            profile_name, lambda: self.full_config, run
        )

    def _set_tls_context(self, pool: Any, url: str, _: object) -> None:
        if url.lower().startswith("https"):
            pool.conn_kw["ssl_context"] = self._tls

    @cached_property
    def _tls(self) -> "ssl.SSLContext":
        return tls.context(self.ca_bundle)
