"""A botocore session whose every client, STS's too, follows snapfs's profile and its trust."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import botocore.loaders
import botocore.session
from botocore.config import Config
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.credentials import ProcessProvider

from snapfs.store import tls
from snapfs.store.program import Program

if TYPE_CHECKING:
    import ssl

# For STS and SSO, which answer within a second. botocore would wait for a minute, five times.
CREDENTIALS_TIMEOUT = 10.0

# Reading the description of S3 takes longer than most commands' requests, so all stores share it.
_LOADER = botocore.loaders.create_loader()


class Session(botocore.session.Session):
    def __init__(self, profile: str, region: str | None, program: Program) -> None:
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
            # botocore prefers AWS_ENDPOINT_URL to the profile's, but it may be the workload's.
            options["endpoint_url"] = ConfiguredEndpointProvider(
                self.full_config, self.get_scoped_config(), service_name, environ={}
            ).provide()
        options["verify"] = True
        client: Any = super().create_client(service_name, *args, **options)
        if not client.meta.region_name:
            # STS at a custom endpoint has no default region, so it gets that of S3.
            options["region_name"] = "us-east-1"
            client = super().create_client(service_name, *args, **options)
        # botocore's own option takes one file, so it can't express a folder or OpenSSL's defaults.
        client._endpoint.http_session._setup_ssl_cert = self._trust
        return client

    def _run_with(self, program: Program) -> None:
        """Let `program` run the credential_process of the profile, and of a role's source."""
        run: Any = program.run
        sources = self.get_component("credential_provider")
        sources.get_provider("custom-process")._popen = run
        builder = sources.get_provider("assume-role")._profile_provider_builder
        builder._create_process_provider = lambda profile_name: ProcessProvider(
            profile_name, lambda: self.full_config, run
        )

    def _trust(self, pool: Any, url: str, _: object) -> None:
        if url.lower().startswith("https"):
            pool.conn_kw["ssl_context"] = self._tls

    @cached_property
    def _tls(self) -> "ssl.SSLContext":
        return tls.context(self.ca_bundle)
