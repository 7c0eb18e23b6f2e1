import shutil
from pathlib import Path

from tests.support.cli import column
from tests.support.media import image, pdf, sent

pytest_plugins = ["tests.support.cli"]


def test_a_worker_gets_attached_files_from_the_store_and_not_from_the_disk(cli, standin):
    contents = {"a.png": image(), "b.pdf": pdf()}
    Path("in").mkdir()
    for name, content in contents.items():
        Path("in", name).write_bytes(content)
    Path("in/rows.csv").write_text("prompt,scan\nRead it,a.png\nRead it,b.pdf\n")
    standin.configure(account="revoked")
    cli("run pipeline.py:single in/rows.csv --attach scan --name b -o out.jsonl", status=3)
    shutil.rmtree("in")
    standin.reset()
    cli("resume b")
    assert (column("scan"), column("status")) == (list(contents), ["done", "done"])
    assert sorted(file for body in standin.requests() for file in sent(body)) == sorted(contents.values())
    assert (standin.stats()["calls"], standin.stats()["repeated"]) == (2, 0)
