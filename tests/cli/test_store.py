"""The command line and the workers' store."""

from rollq import Job
from tests.support.waiting import until_status


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


async def test_a_run_with_its_own_redis_leaves_no_file(rollq, tmp_path):
    store = {"ROLLQ_STORE": "store", "ROLLQ_STORE_ABOVE": "0", "ROLLQ_REDIS": ""}
    await rollq("run", rollq.prompts(300), "-o", "out.jsonl", "--engine", "sim", "--max-tokens", 4, **store)
    assert len(rollq.rows()) == 300
    assert (tmp_path / "store").is_dir() and files_in(tmp_path / "store") == []


async def test_show_names_a_lost_file_and_its_remedy_works(rollq, client, fleet, tmp_path):
    await fleet.start(store=str(tmp_path / "store"), store_above=0)
    await client.submit(job := Job(id="a", prompt=[1]))
    await until_status(client, lambda status: status.done)
    (file,) = files_in(tmp_path / "store")
    file.unlink()
    shown = (await rollq("show", "a", COLUMNS="1000")).out
    assert "lost_result" in shown and "purge the job" in shown
    await rollq("purge", "a")
    assert (await (await client.submit(job)).results(30))[0].status == "done"
