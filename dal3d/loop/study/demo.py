"""A small study on simulated drives, which ends with one batch left to annotate."""

from contextlib import suppress
from pathlib import Path

from dal3d.loop.loop import Loop
from dal3d.loop.oracle import GroundTruthOracle
from dal3d.loop.storage.schema import PickRecord
from dal3d.loop.storage.writer import Store
from dal3d.loop.study.config import read_study
from dal3d.loop.study.runner import run_study

STUDY_PATH = Path(__file__).with_suffix(".toml")
REGIONS_STUDY_PATH = STUDY_PATH.with_stem("demo-regions")


def run_demo(directory: Path, *, regions: bool = False, progress: bool = True) -> list[PickRecord]:
    """Run or resume the demo in `directory`, and return the default strategy's next picks.

    With `regions`, it compares regions with whole scans, for semantic segmentation.
    """
    study = read_study(path := REGIONS_STUDY_PATH if regions else STUDY_PATH)
    with run_study(study, directory, device="cpu", progress=progress) as results:
        oracle = GroundTruthOracle(results.open_frames())
    with suppress(FileExistsError), (directory / "study.toml").open("xb") as file:
        file.write(path.read_bytes())
    with Store(directory) as store:
        run = store.run("default", study.seeds[0])
        loop = Loop(store, run, study.loop_configs[run.name], oracle.frames, oracle, device="cpu")
        if not loop.get_unit_ids("sent"):
            loop.ask()
        sent_ids = set(loop.get_unit_ids("sent"))
        return [pick for pick in store.picks(run) if pick.id in sent_ids]
