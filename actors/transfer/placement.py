"""Which hosts get a transfer actor."""

from conf.schema import Conf


def transfer_hosts(conf: Conf, own_host: str | None = None) -> dict[str, tuple[str, ...]]:
    """Each one's `ActorSpec.hosts`, by name: the supervisor's host, and every host listed."""
    listed = dict.fromkeys(host for stage in conf.stages.values() for host in stage.hosts)
    places: list[tuple[str, ...]] = [(), *((host,) for host in listed if host != own_host)]
    return {f"transfer-{index}": hosts for index, hosts in enumerate(places)}
