"""Seeing a run through: storing what the learner yields, and starting it again after a death."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial

from ray_rlhf.cluster import Host
from ray_rlhf.cluster.sizing import smaller
from ray_rlhf.commands.resuming import origin
from ray_rlhf.commands.stopping import Stop
from ray_rlhf.errors import Lost, OutOfMemory, RunError
from ray_rlhf.records import Notice, Order, Result, Snapshot, StepResult
from ray_rlhf.store.checkpoints import Checkpoint
from ray_rlhf.store.folder import RunFolder
from ray_rlhf.training.plan import Plan
from ray_rlhf.training.starting import started, write_start


def supervised(
    host: Host,
    plan: Plan,
    folder: RunFolder,
    saved: Checkpoint | None,
    say: Callable[[str], None],
    stop: Stop,
    enough: Callable[[int], bool] = lambda step: False,
) -> Generator[StepResult, None, None]:
    """Each step's result, once it is stored. At a step that is `enough`, the run finishes."""
    config, own, losses, said = plan.config, origin(plan), 0, set[str]()
    again = "the same command" + " without train.resume=false" * (not config.train.resume)
    if config.lora and config.corrects:
        if not saved:
            say(f"Computing the adapter's start by {config.lora.init}")
            folder.keep_start(partial(write_start, plan))
        plan = started(plan, folder.path, folder.place)

    def ask() -> Order:
        order = stop.order()
        return "finish" if enough(step) else order

    while not stop.asked and not folder.finished:
        folder.rewind(saved)
        start = saved.snapshot if saved else None
        step = start.step if start else 0
        try:
            with closing(host.run(plan, start, folder.path, ask)) as run:
                for news in run:
                    if isinstance(news, Notice):
                        if news.text not in said:
                            said.add(news.text)
                            say(news.text)
                        continue
                    stop.gently = True
                    if isinstance(news, Result):
                        folder.finish(config.result_name, news)
                    elif isinstance(news, Snapshot):
                        saved, losses = Checkpoint(news, own), 0
                        folder.save(saved, config.train.keep_checkpoints)
                    else:
                        folder.record(news)
                        step = news.step
                        yield news
        except OutOfMemory:
            stop.gently, (plan, change) = False, smaller(plan)
            back = saved.snapshot.step if saved else 0
            say(f"The learner ran out of GPU memory, and goes back to step {back} with {change}")
        except Lost as loss:
            stop.gently, losses = False, losses + 1
            if stop.asked or folder.finished:
                break
            if losses > (most := config.cluster.max_restarts):
                raise RunError(
                    f"{loss}, and cluster.max_restarts ({most}) is used up with no new "
                    f"checkpoint; see logs/. To resume, give {again}"
                ) from None
            say(f"Going back to step {saved.snapshot.step if saved else 0}, as {loss}")
    if stop.asked:
        if saved and not folder.finished:
            say(f"Step {saved.snapshot.step} is saved; to resume, give {again}")
        raise KeyboardInterrupt
