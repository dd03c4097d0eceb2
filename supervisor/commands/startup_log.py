"""What the log says while the tree starts, and once it has."""

import asyncio
import json
import logging
import shlex

from supervisor.admin.entries import describe
from supervisor.tree.supervisor import Supervisor

log = logging.getLogger(__name__)

_PROGRESS_S = 5.0


async def show_progress(supervisor: Supervisor) -> None:
    """Until every actor is ready."""
    while True:
        try:
            await asyncio.wait_for(supervisor.all_ready.wait(), _PROGRESS_S)
            return
        except TimeoutError:
            entries = describe(supervisor).values()
        late = [each for each in entries if each.state != "ready"]
        places = "; ".join(f"{each.name}: {each.activity or each.state}" for each in late[:8])
        log.info("%d of %d actors are ready; %s", len(entries) - len(late), len(entries), places)


def greet(model: str, api: str, admin: str, *, keyed: bool) -> None:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
    key = ' -H "Authorization: Bearer $VIGIL_API_KEY"' if keyed else ""
    log.info("serving %s at %s/v1; the status page is at %s/", model, api, admin)
    log.info(
        "try: curl %s%s -H 'Content-Type: application/json' -d %s",
        shlex.quote(f"{api}/v1/chat/completions"),
        key,
        shlex.quote(json.dumps(body)),
    )
