"""Takes a request to reload: reads and checks the release, and chooses how to move to it."""

import asyncio
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from actors.planning.devices import Placement, replica_counts
from actors.planning.fit import require_fit
from actors.planning.reload_plan import Drain, Switch, has_pause, on_free_cards, plan
from actors.planning.scaling import Scaling
from actors.topology import API
from conf.loader import ConfError
from conf.reloading import Effect
from npu.config.spec import ModelError
from supervisor.admin.listeners import CannotListen
from supervisor.admin.trees import Reload
from supervisor.cluster.hosts import ProvisionedHosts
from supervisor.commands.flags.settings import warn_if_unguarded
from supervisor.commands.model_check import check_apart
from supervisor.commands.reloading.generation import Generation
from supervisor.commands.reloading.generations import Generations
from supervisor.commands.reloading.release import CommandLine, Release
from supervisor.commands.reloading.upgrade import Failed, Upgrade
from supervisor.process.host import LaunchError
from supervisor.telemetry.background import in_background
from supervisor.tree.reconfigure import Changes, Conflict, Impossible

_QUEUE_POLL_S = 0.1


class Reloader:
    """The admin port's `Trees`. One reload runs at a time, and no other change runs beside it."""

    def __init__(self, generations: Generations, command_line: CommandLine) -> None:
        self.under_way: Reload | None = None
        self._generations = generations
        self._command_line = command_line
        self._is_queued = False

    @property
    def current(self) -> Generation:
        return self._generations.current

    @property
    def others(self) -> list[Generation]:
        return self._generations.others

    def changes(self) -> Changes:
        if self.under_way is not None:
            raise Conflict("change_under_way", f"a reload is under way: {self.under_way.step}")
        return self.current.changes

    def reload(self, force: bool) -> Reload:
        if obstacle := self._obstacle():
            raise obstacle
        self.under_way = reload = Reload()
        self._generations.tasks.vital(self._run(reload, force))
        return reload

    def queue(self) -> None:
        """Reloads as soon as nothing else changes. For a signal, whose sender cannot be refused."""

        async def reload_when_free() -> None:
            while self._obstacle():  # noqa: ASYNC110
                await asyncio.sleep(_QUEUE_POLL_S)
            self._is_queued = False
            self.reload(force=False)

        if not self._is_queued:
            self._is_queued = True
            self._generations.tasks.vital(reload_when_free())

    def _obstacle(self) -> Conflict | None:
        if self._generations.is_stopping:
            return Conflict("shutting_down", "the server is shutting down")
        if self.under_way is not None:
            return Conflict("change_under_way", f"a reload is under way: {self.under_way.step}")
        if not self.current.policy.has_served:
            return Conflict("change_under_way", "the server is still starting")
        if subjects := self.current.changes.under_way:
            return Conflict("change_under_way", f"{subjects[0]} is still being changed")
        return None

    async def _run(self, reload: Reload, force: bool) -> None:
        def say(step: str) -> None:
            reload.step = step
            self.current.events.record("change", "reload", step)

        try:
            say("reading the conf and the model")
            await self._reload(reload, Upgrade(self._generations, force, say), force)
            changed = ", ".join(reload.changed)
            say(f"done, with changes to {changed}" if changed else "done; nothing has changed")
        except (ConfError, ModelError, CannotListen, LaunchError, Impossible) as error:
            reload.refusal = Impossible(f"{error} (the reload has changed nothing)")
        except Conflict as error:
            reload.refusal = error
        except Failed as error:
            reload.failure = str(error)
        except BaseException:
            reload.failure = "the server stopped"
            raise
        finally:
            if why := reload.refusal or reload.failure:
                self.current.events.record("change_failed", "reload", str(why))
            self.under_way = None
            reload.outcome.set_result(reload.failure)

    async def _reload(self, reload: Reload, upgrade: Upgrade, force: bool) -> None:
        old = self.current
        release = await self._read(old.release)
        differences = old.release.differences(release)
        reload.changed, effects = list(differences), set(differences.values())
        counts = self._counts(release, differences)
        if "api.key" in differences:
            warn_if_unguarded(release.conf)
        if Effect.GENERATION in effects or not self._fits_in_place(release, counts):
            await self._replace_all(upgrade, release, counts, force)
            return
        # The workers keep their caches, and so the context length that was fitted to those.
        model = replace(release.conf.model, max_len=old.release.conf.model.max_len)
        release = release.over(old.release, replace(release.conf, model=model))
        if "model.chat_template_kwargs" in differences:
            await check_apart(release.conf, release.model, tensors=False)
        if Effect.API in effects:
            await upgrade.replace_api(release)
        await upgrade.scale(counts)
        old.configure(release)

    async def _read(self, running: Release) -> Release:
        clock, timeout_s = self._generations.clock, running.conf.supervisor.download_timeout_s
        try:
            async with clock.timeout(timeout_s):
                release = await in_background(
                    "read", partial(running.read_again, self._command_line)
                )
        except TimeoutError:
            limit = f"{timeout_s:g} s (supervisor.download_timeout_s)"
            raise ConfError(f"the conf and the model's config were not read in {limit}") from None
        except (ConfError, ModelError, CannotListen):
            raise
        except Exception as error:  # no file, however odd, may end a server that serves
            raise ConfError(f"the conf or the model could not be read: {error!r}") from error
        await release.pin(clock)
        return release

    def _counts(self, release: Release, differences: Mapping[str, Effect]) -> dict[str, int]:
        """A stage that was scaled keeps its size, unless the conf's own number has changed."""
        running = self.current.changes.counts
        return {
            stage: count if f"{stage}.replicas" in differences else running.get(stage, count)
            for stage, count in replica_counts(release.conf, release.model).items()
        }

    def _fits_in_place(self, release: Release, counts: Mapping[str, int]) -> bool:
        """Whether the running replicas can keep their caches. Raises Impossible."""
        old = self.current
        if counts == old.changes.counts and release.conf.api == old.release.conf.api:
            return True
        scaling = old.scaling.again(release.conf, counts)
        scaling.tree(counts)
        return scaling.fits(counts, ())

    async def _replace_all(
        self, upgrade: Upgrade, release: Release, counts: Mapping[str, int], force: bool
    ) -> None:
        old, scaling = self.current, self._scaling(release, counts)
        # What the operator has stopped stays stopped, unless nothing could be served without it.
        left_out, whole = old.stopped() - {API}, scaling.footprint(counts)
        staying = set(whole.without(left_out).replicas.values())
        left_out -= {name for name in whole.pipeline() if whole.replicas[name] not in staying}
        after = whole.without(left_out)
        steps = plan(old.scaling.footprint(old.changes.counts).without(old.stopped()), after)
        if has_pause(steps, after) and not force and old.may_serve():
            raise Conflict(
                "last_replica",
                "the memory plan has no room for the new generation beside the old one's last "
                'replicas; {"force": true} stops those first, and requests fail until the new '
                "ones have loaded",
            )
        # Before an old replica is given up, look for all that could keep a new one from starting.
        is_beside = steps[1:] == [Switch(), Drain()]
        await check_apart(release.conf, release.model, tensors=not is_beside)
        new = self._generations.successor(release, scaling)
        new.hold(left_out)
        if isinstance(new.agent, ProvisionedHosts):
            specs = new.registry.specs.values()
            await new.agent.provide(each for each in specs if new.state(each.name) != "stopped")
        await upgrade.replace_all(new, steps, after.pipeline())

    def _scaling(self, release: Release, counts: Mapping[str, int]) -> Scaling:
        """The new generation's plan, on sound unused cards if there are any. Raises ConfError."""
        stages = {
            stage: replace(release.conf.stages[stage], replicas=n) for stage, n in counts.items()
        }
        conf, generations = replace(release.conf, **stages), self._generations
        require_fit(conf, release.model)
        scaling = generations.scaling(release, conf)
        if conf.cluster.ray_address:  # Ray has reserved only the cards that are in use
            return scaling
        accused = (device for _, device in self.current.integrity.card_verdicts)
        taken = {*self.current.scaling.placements.values()}
        taken |= {Placement("", int(device.partition(":")[2])) for device in accused}
        moved = on_free_cards(scaling.placements, taken, release.model.card_bytes)
        return generations.scaling(release, conf, moved)
