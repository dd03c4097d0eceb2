"""Finds the model that a command line names, or says all that is wrong with that line."""

import logging
from collections.abc import Sequence
from pathlib import Path

from actors.planning.devices import model_for
from actors.planning.fit import require_fit, with_api_budget_that_fits, with_fitting_len
from conf.loader import ConfError
from conf.schema import Conf
from npu.config.hub import locate
from npu.config.spec import ModelError, ModelSpec
from supervisor.commands.flags.settings import one_message, refuse

log = logging.getLogger(__name__)


def choose_model(conf: Conf, problems: Sequence[str], *, for_plan: bool) -> tuple[Conf, ModelSpec]:
    """The conf has its "auto" length resolved. Raises ConfError, always if there are `problems`.

    What the model and the memory plan would refuse next joins the flags' `problems`.
    """
    if not for_plan and not Path(conf.model.name).expanduser().is_dir():
        refuse(problems)  # without a wait for the hub
    on_cards = for_plan and bool(conf.memory.cards_mb)
    try:
        folder = locate(conf.model.name, conf.model.revision, for_plan=for_plan)
        model = model_for(conf, folder, for_plan=for_plan)
        fitted = with_fitting_len(conf, model, on_cards=on_cards)
        fitted = with_api_budget_that_fits(fitted, model)
        if problems:
            require_fit(fitted, model, on_cards=on_cards)
    except (ConfError, ModelError) as error:
        raise ConfError(one_message([*problems, str(error)])) from None
    refuse(problems)
    if conf.model.max_len == "auto":
        log.info('model.max_len = "auto": %s tokens', fitted.model.max_len)
    return fitted, model
