"""The checks in their order, and what each needs to have passed."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ..distributed.init.detection import Detection
from ..distributed.init.device import select_local_device
from . import links, timeouts, training, transfers, versions
from .devices import check_devices
from .folder import Scratch
from .ranks import FIX_LAUNCH, ContactLost
from .report import CheckFailed, Finding, NotApplicable, Report, counted
from .runner import Runner, WorkHung
from .tiny_model import STEPS, shape_for

# What a check may need besides other checks.
_ALL_RANKS = "all ranks"
_RECENT_VERSIONS = "a DeepSpeed and a torch that are recent enough"
_FREE_GROUP = "a process group in which no earlier check has hung"
_FOR_TRAINING = (_ALL_RANKS, _RECENT_VERSIONS, "devices", "gloo", "backend", _FREE_GROUP)


class Examination:
    """One run of the doctor on one rank. All ranks that are in contact come to the same findings.

    The method of each check is named after it, so that the stack of a crash names the check.

    Args:
        runner: Runs each check's work on all ranks.
        detection: How this process was launched; or, if that isn't understood, why.
        folder: The user's path or URL.
        on_change: Called as each check begins, and as it ends, with its finding.
    """

    def __init__(
        self,
        runner: Runner,
        detection: Detection | str,
        folder: str,
        on_change: Callable[[Report, Finding | None], None],
    ) -> None:
        self.report = Report(setup={"folder": folder})
        self._runner = runner
        self._ranks = runner.ranks
        self._detection = detection
        self._scratch = Scratch(runner, folder)
        self._on_change = on_change
        self._began = time.monotonic()
        # The checks that have passed, and the other needs that are met.
        self._met = {_FREE_GROUP}

    def run(self) -> None:
        """Fill the report. The folder is tidied up even after an interruption."""
        try:
            self._check("launch", self._check_launch)
            # Rank 0 has the report, so one that can't reach it has nothing to add.
            if 0 in self._ranks.present:
                self._run_checks()
            self.report.is_complete = True
        except ContactLost:
            # The report has it as the last finding.
            return
        finally:
            if not self.report.is_complete:
                self._scratch.remove_alone()
            self.report.not_checked = self._not_checked()
            self.report.seconds = round(time.monotonic() - self._began, 1)

    def _run_checks(self) -> None:
        self._check("versions", self._check_versions)
        self._check("folder", self._check_folder)
        self._check("gloo", self._check_gloo)
        self._check("devices", self._check_devices)
        own_gloo = ("gloo",) if self.report.setup.get("backend") == "gloo" else ()
        self._check("backend", self._check_backend, _ALL_RANKS, "devices", *own_gloo)
        self._check("training", self._check_training, *_FOR_TRAINING)
        self._check("timeouts", self._check_timeouts, *_FOR_TRAINING)
        self._check("transfers", self._check_transfers, *_FOR_TRAINING)
        self._check("resume", self._check_resume, *_FOR_TRAINING, "folder")
        self._check("bf16", self._check_bf16, *_FOR_TRAINING)
        self._check("zero_bubble", self._check_zero_bubble, *_FOR_TRAINING)
        self._check("cleanup", self._check_cleanup)

    def _check(self, name: str, check: Callable[[], str], *needs: str) -> None:
        if not self._ranks.are_all_present:
            self._met.discard(_ALL_RANKS)
        unmet = [need for need in needs if need not in self._met]
        if unmet:
            is_check = any(finding.name == unmet[0] for finding in self.report.checks)
            need = f"the check {unmet[0]!r} to pass" if is_check else unmet[0]
            self._note(Finding(name, "blocked", f"needs {need}"))
            return
        self.report.running = self._runner.check_name = name
        self._on_change(self.report, None)
        began = time.monotonic()
        try:
            detail = check()
        except NotApplicable as reason:
            self._note(Finding(name, "not_applicable", str(reason)))
        except CheckFailed as failure:
            self._note(Finding(name, "fail", failure.detail, failure.remedy, round(time.monotonic() - began, 1)))
            if isinstance(failure, ContactLost):
                raise
        else:
            self._met.add(name)
            self._note(Finding(name, "pass", detail, None, round(time.monotonic() - began, 1)))

    def _note(self, finding: Finding) -> None:
        self.report.checks.append(finding)
        self.report.running = None
        self._on_change(self.report, finding)

    # The checks

    def _check_launch(self) -> str:
        if isinstance(self._detection, str):
            raise CheckFailed(self._detection, FIX_LAUNCH)
        launch = self._ranks.launch
        self.report.setup.update(launcher=launch.launcher, world_size=launch.world_size)
        try:
            self._ranks.connect(self._detection)
        finally:
            self.report.setup["hosts"] = sorted(set(self._ranks.rendezvous.hosts.values()))
        self._met.add(_ALL_RANKS)
        size = f"{counted(launch.world_size, 'rank')} on {counted(len(self.report.setup['hosts']), 'host')}"
        how = {"none": "without a launcher", "environment": "with RANK and WORLD_SIZE set"}
        return f"{size}, started {how.get(launch.launcher, f'by {launch.launcher}')}"

    def _check_versions(self) -> str:
        by_rank = self._runner.run(versions.installed_versions, "Install the package again.")
        self.report.setup["versions"] = by_rank[self._ranks.launch.rank]
        if versions.can_train(by_rank):
            self._met.add(_RECENT_VERSIONS)
        return versions.check_versions(self._ranks, by_rank)

    def _check_folder(self) -> str:
        return self._scratch.check()

    def _check_gloo(self) -> str:
        return links.check_gloo(self._runner)

    def _check_devices(self) -> str:
        setup = check_devices(self._runner, trusts_version=_RECENT_VERSIONS in self._met)
        self.report.setup.update(setup)
        return f"{setup['accelerator']} ({', '.join(setup['devices'])}) computes on every rank"

    def _check_backend(self) -> str:
        return links.check_backend(self._runner, self.report.setup["backend"])

    def _with_engine(self, work: Callable[[], Any], remedy: str = training.REPORT_IT) -> list[Any]:
        """Return each rank's result of work that needs the process group."""

        def on_own_device() -> Any:
            # Each thread has its own current device.
            select_local_device()
            return work()

        try:
            return list(self._runner.run(on_own_device, remedy, self._runner.work_seconds).values())
        except WorkHung:
            self._met.discard(_FREE_GROUP)
            raise

    def _check_training(self) -> str:
        shape = shape_for(self._ranks.launch.world_size)
        self.report.setup.update(shape._asdict())
        results = self._with_engine(training.train_in_fp32)
        layout = f"{counted(shape.stages, 'stage')} and {counted(shape.replicas, 'replica')}"
        return f"{STEPS} steps on {layout} match plain torch: {_differences(results)}"

    def _check_timeouts(self) -> str:
        shortest = min(self._with_engine(timeouts.outwait_a_timeout, timeouts.REMEDY))
        detail = f"every group waits {shortest / 60:.0f} min or more, and a read {timeouts.STALL_SECONDS / 60:.0f} min"
        if self._ranks.launch.world_size == 1:
            return detail
        return f"{detail}; one made for {timeouts.SHORT_SECONDS} s waited {timeouts.LATE_SECONDS} s for a rank"

    def _check_transfers(self) -> str:
        size = max(self._with_engine(transfers.transfer_batches))
        if not self.report.setup["has_streams"]:
            return f"batches of {size / 2**20:g} MiB arrive intact"
        return f"batches of {size / 2**20:g} MiB reach a busy device intact, on the side stream and by plain copies"

    def _check_resume(self) -> str:
        difference = max(self._with_engine(partial(training.resume_with_dropout, self._scratch.location("resume"))))
        closeness = f"to within {difference:.0e}" if difference else "exactly"
        return f"after a save and a background save, a fresh engine repeats the losses {closeness}, with dropout"

    def _check_bf16(self) -> str:
        if not self.report.setup["has_bf16"]:
            raise NotApplicable("not every device has bf16")
        folder = self._scratch.location("bf16") if "folder" in self._met else None
        results = self._with_engine(partial(training.train_in_bf16, folder))
        first_copies: dict[str, str] = {}
        for rank, result in enumerate(results):
            for layer, weight in result["weights"].items():
                if first_copies.setdefault(layer, weight) != weight:
                    raise CheckFailed(
                        f"the copy of layer {layer} that {self._ranks.describe([rank])} holds differs from another.",
                        training.REPORT_IT,
                    )
        resumes = "" if folder is None else "; it resumes"
        return f"with ZeRO-1 and tied weights: {_differences(results)}; copies are equal{resumes}"

    def _check_zero_bubble(self) -> str:
        if shape_for(self._ranks.launch.world_size).stages == 1:
            raise NotApplicable("one stage has no gaps to fill")
        is_mixed = self.report.setup["has_bf16"]
        remedy = "Leave pipeline_schedule at its default, and report this with the output of --json."
        results = self._with_engine(partial(training.train_with_zero_bubble, is_mixed), remedy)
        return f"that schedule matches plain torch in {'bf16' if is_mixed else 'fp32'}: {_differences(results)}"

    def _check_cleanup(self) -> str:
        return self._scratch.remove()

    def _not_checked(self) -> list[str]:
        setup = self.report.setup
        subjects = []
        if not self._ranks.are_all_present:
            subjects.append("anything on the ranks that are missing")
        if setup.get("accelerator") == "cpu":
            subjects.append("anything on a GPU: its backend, its kernels and its random generator")
        if setup.get("has_streams") is False:
            subjects.append("pinned memory and the side stream, since this accelerator has no streams")
        if setup.get("has_bf16") is False:
            subjects.append("bf16, ZeRO-1 and tied weights")
        if self.report.is_single_rank:
            subjects.append("anything between ranks, since there is only one")
        elif "launch" in self._met and len(setup["hosts"]) == 1:
            subjects.append("links, versions and the folder across hosts, since all ranks are on one")
        if setup.get("replicas") == 1 and setup["world_size"] > 1:
            subjects.append(f"replicas, since {setup['world_size']} ranks make only one pipeline")
        return subjects


def _differences(results: list[dict[str, float]]) -> str:
    loss = max(result["loss"] for result in results)
    update = max(result["update"] for result in results)
    return f"losses within {loss:.0e}, updates within {update:.0e}"
