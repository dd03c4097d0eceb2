"""What a reload has to do when a key has changed."""

from enum import Enum, auto
from operator import attrgetter

from conf.keys import KEYS
from conf.schema import Conf


class Effect(Enum):
    # The supervisor's own process holds the value, so the reload is refused.
    FIXED = auto()
    # Only the API reads it. The API is replaced, and the workers keep their weights and caches.
    API = auto()
    SCALE = auto()
    # Every actor is replaced.
    GENERATION = auto()


# By key, or else by table. A generation is built from the whole conf, so any other key is safe.
_EFFECTS = {
    **dict.fromkeys(("admin", "cluster", "api.host", "api.port", "log.format"), Effect.FIXED),
    **dict.fromkeys(("encoder.hosts", "prefill.hosts", "decode.hosts"), Effect.FIXED),
    **dict.fromkeys(("api", "router", "tracing"), Effect.API),
    **dict.fromkeys(("model.served_name", "model.chat_template_kwargs"), Effect.API),
    **dict.fromkeys(("encoder.replicas", "prefill.replicas", "decode.replicas"), Effect.SCALE),
}


def effects(old: Conf, new: Conf) -> dict[str, Effect]:
    """The effect of each key whose value differs."""
    changed = (key for key in KEYS if attrgetter(key)(old) != attrgetter(key)(new))
    return {key: _effect(key, old, new) for key in changed}


def _effect(key: str, old: Conf, new: Conf) -> Effect:
    if key == "api.tls_cert" and None in (old.api.tls_cert, new.api.tls_cert):
        return Effect.FIXED  # every client would need another URL
    if key == "supervisor.heartbeat_timeout_s" and old.cluster.ray_address:
        return Effect.FIXED  # the links to the hosts' agents keep it
    return _EFFECTS.get(key) or _EFFECTS.get(key.partition(".")[0], Effect.GENERATION)
