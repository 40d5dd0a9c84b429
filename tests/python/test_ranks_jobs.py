"""Several jobs in the same ranks, as a program that uses the library runs them."""

import re
import socket

import pytest

from helpers import TAPER
from ranks import finish, start

TOOL = TAPER.parent / "rank_jobs"
MODULE = TAPER.parent / "taper-mpi.so"
OF_TWO, OF_THREE = "sum 9 from é0", "sum 18 from é0"


def steps(*scripts, status=0):
    """A rank for each string of steps. Returns the lines that each printed."""
    job = start([[TOOL, *script.split()] for script in scripts], {"MODULE": MODULE})
    output = finish(job, status).stdout
    return [re.findall(rf"^{rank} (.*)$", output, re.M) for rank in range(len(scripts))]


def origin(rank):
    return f"rank {rank} on {socket.gethostname()}: " if rank else ""


def test_job_after_job_on_any_thread():
    for rank, lines in enumerate(steps(*["join job thread join job"] * 2)):
        assert lines == [f"is {rank} of 2", OF_TWO, OF_TWO, f"is {rank} of 2", OF_TWO]


@pytest.mark.parametrize("rank", [0, 2])
def test_one_rank_s_failure_reaches_all_and_another_job_follows(rank):
    failures = ["fail-early", "fail-midway", "fail-late"]
    scripts = ["job " * 6] * 3
    scripts[rank] = " ".join(f"{failure} job" for failure in failures)
    expected = [f"failed: {origin(rank)}{failure} of {rank}" for failure in failures]
    for lines in steps(*scripts):
        assert (lines[::2], lines[1::2]) == (expected, [OF_THREE] * 3)


def test_ranks_that_all_fail_return_with_rank_0_s_error():
    scripts = [
        "fail-midway fail-early job",
        "fail-early fail-midway job",
        "fail-midway " * 2 + "job",
    ]
    expected = ["failed: fail-midway of 0", "failed: fail-early of 0", OF_THREE]
    assert steps(*scripts) == [expected] * 3


def test_a_failure_that_was_caught_comes_again():
    expected = [f"failed: {origin(1)}fail-midway of 1", OF_TWO]
    assert steps("carry-on job", "fail-midway job") == [expected] * 2


@pytest.mark.full
def test_rank_0_may_take_long_to_clean_up():
    first, *others = steps("slow-to-clean-up job", *["fail-early job"] * 2)
    assert re.fullmatch(r"failed: rank [12] on .*", first[0]) and first[1] == OF_THREE
    assert others == [first] * 2


@pytest.mark.full
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_gets_no_answer_ends_the_job_itself(rank):
    scripts = ["stall"] * 2
    scripts[rank] = "fail-midway job give-up=3"
    lost, refused, told = steps(*scripts, status=3)[rank]
    assert (lost, told) == (f"lost: {origin(rank)}fail-midway of {rank}", "tells ")
    assert "lost touch" in refused


def test_a_rank_that_exits_in_failure_between_jobs_ends_the_others():
    assert steps("job job", "job exit=3", status=3) == [[OF_TWO]] * 2


def test_a_rank_that_exits_well_between_jobs_is_not_waited_for():
    refusal = "refused: rank 1 is exiting, and a job needs every rank"
    assert steps("job job job", "job") == [[OF_TWO, refusal, refusal], [OF_TWO]]


def test_the_lowest_rank_that_gives_up_first_tells_why():
    lines = steps("job give-up=1", "join give-up=2", "join give-up=3", status=2)
    assert [line for each in lines for line in each if "tells" in line] == [f"tells {origin(1)}"]


def test_a_program_s_own_mpi_is_left_to_it():
    first, second = steps("init job job job job finalize job", "init job fail-midway job finalize")
    assert first[:3] == second[:3] == [OF_TWO, f"failed: {origin(1)}fail-midway of 1", OF_TWO]
    assert "rank 1 is exiting" in first[3]
    assert first[4] == second[3] == "finalized"
    assert "MPI has been finalized" in first[5]


def test_a_program_may_finalize_the_mpi_that_taper_started():
    assert steps(*["job finalize"] * 2) == [[OF_TWO, "finalized"]] * 2


def test_a_forked_child_is_no_rank():
    for before, refusal, child, after in steps(*["job fork job"] * 2):
        assert (before, child, after) == (OF_TWO, "child ended", OF_TWO)
        assert "forked from a rank" in refusal


def test_two_jobs_at_once_are_refused():
    (refusal, done), other = steps("two-at-once", "job")
    assert "one at a time" in refusal and [done] == other == [OF_TWO]
