from pathlib import Path

from tests.support import run_python


def test_32769_tokens_finish_with_any_num_proc_and_fork_safe_cures_specforge_and_an_image_map():
    output = run_python(Path(__file__).with_name("deadlock_script.py"), env={"OMP_NUM_THREADS": "2"}).stdout
    assert [line.removeprefix("found: ") for line in output.splitlines() if line.startswith("found: ")] == [
        f"lengths {[32_769] * 6} forks 0",
        "equal [True, True, True] shades [10, 200] forked True",
        "stock SpecForge is still waiting",
    ]
