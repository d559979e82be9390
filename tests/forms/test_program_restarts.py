"""A program that goes on from its own files keeps every score, and one that cannot be followed starts over."""

import pytest

from support.bench import losses
from support.sources import contents, held, write
from tunekit.protocol.uplink import Interrupt
from tunekit.system.clock import wait_until

CURVE = {1: 9, 2: 5, 3: 1, 4: 4, 5: 6, 6: 7}
# It resumes by itself, and its first attempt ends after the third epoch, which is its best.
TRAINER = f"""
    import os, time
    os.makedirs(os.path.dirname(saved := "SAVED"), exist_ok=True)
    done = int(open(saved).read()) if os.path.exists(saved) else 0
    BEGIN
    for epoch in range(done + 1, 7):
        loss = {CURVE}[epoch]
        print(epoch, file=open("LEDGER", "a"))
        open(saved, "w").write(str(epoch))
        REPORT
        if epoch == 3 and not os.path.exists("LEDGER.ended"):
            open("LEDGER.ended", "w")
            END
"""
COUNTED = "print(f'epoch {epoch} loss={loss}')"
TO_A_TABLE = "print(f'{epoch},{loss}', file=log, flush=epoch < 3)"
TABLE = {"begin": "log = open('log.csv', 'a'); print('epoch,loss', file=log)", "report": TO_A_TABLE}


def program(root, begin="pass", report=COUNTED, end="os._exit(3)", saved="out/last", **command):
    parts = {"BEGIN": begin, "REPORT": report, "END": end, "SAVED": saved, "LEDGER": str(root.parents[1] / "ledger")}
    source = TRAINER
    for name, text in parts.items():
        source = source.replace(name, text)
    write(root, {"train.py": source})
    return held(root, command={"run": "python train.py", **command})


def trained(root):
    return (root.parents[1] / "ledger").read_text().replace("\n", "")


@pytest.mark.parametrize(
    "how",
    [
        {"begin": "done and print(f'loaded the checkpoint (loss: 1)')"},
        {"report": f"{COUNTED}; print(f'Best so far: loss={{min(loss, 1 if epoch > 3 else 9)}}')"},
        {"saved": "../saved/last", "resume": "--resume"},
        {"metrics": {"csv": "log.csv"}, "end": "log.close(); os._exit(3)", **TABLE},
        pytest.param(
            {
                "metrics": {"tensorboard": "tb"},
                "begin": "from tensorboardX import SummaryWriter as Log",
                "report": "with Log('tb', filename_suffix=str(epoch)) as tb: tb.add_scalar('loss', loss, 100 * epoch)",
            },
            marks=pytest.mark.slow,
        ),
    ],
    ids=["a line at its start", "a line after each", "files above", "a row at its crash", "a global step"],
)
def test_it_goes_on_and_keeps_its_scores(bench, root, how):
    trial = bench.run(program(root, **how), epochs=6)

    assert (trial.status, losses(trial), trained(root)) == ("completed", CURVE, "123456")
    assert ("--resume" in trial.attempt_log.command) == ("resume" in how)


def test_rows_that_it_writes_as_it_is_stopped_or_killed_count(bench, root):
    code = program(root, **TABLE, metrics={"csv": "log.csv"}, end="time.sleep(60)")

    def interrupt(event, uplink):
        if getattr(event, "position", 0) == 2:
            wait_until((root.parents[1] / "ledger.ended").exists, 30)
            uplink.interrupt = Interrupt(10)

    trial = bench.run(code, epochs=6, on_event=interrupt)

    assert (trial.status, trial.score) == ("interrupted", 1)
    # As if it had trained one more epoch after the search was killed.
    write(work := bench.folder.workdir(0).path, {"out/last": "4", "log.csv": (work / "log.csv").read_text() + "4,4\n"})
    assert (losses(bench.run(code, epochs=6, resume=trial)), trained(root)) == (CURVE, "12356")


@pytest.mark.parametrize("command", [{}, {"resume": "--resume"}], ids=str)
def test_without_a_count_it_starts_over(bench, root, command):
    trial = bench.run(program(root, report="print(f'loss={loss}')", **command), epochs=6)

    assert (losses(trial), trained(root)) == (CURVE, "123" + "123456")


def test_a_last_line_without_a_count_is_still_a_report(bench, root):
    code = program(root, end="print('in the end, loss=0.5'); break")

    assert bench.run(code, epochs=6, score="last").score == 0.5


def test_a_log_that_a_run_by_hand_has_left_is_not_the_trials(bench, root):
    table = "epoch,loss\n1,2\n2,1\n"
    write(root, {"train.py": f"open('log.csv', 'w').write({table!r})", "log.csv": table})

    trial = bench.run(held(root, command={"run": "python train.py", "metrics": {"csv": "log.csv"}}), epochs=2)

    assert losses(trial) == {1: 2, 2: 1}


def test_a_checkpoint_that_a_run_by_hand_has_left_stops_the_search_until_it_is_gone(bench, root):
    write(root, {"out/last": "3"})
    code = program(root, end="pass")

    trial = bench.run(code, epochs=6)

    assert (trial.status, trial.score, trial.incidents[-1].ends_search) == ("interrupted", None, "misread")
    assert "out/last" in trial.incidents[-1].message
    (root / "out/last").unlink()
    assert losses(bench.run(code, epochs=6, resume=trial)) == CURVE


def test_scores_that_begin_late_are_no_sign_of_that_if_the_file_is_not_read(bench, root):
    source = "open('model', 'w'); open('model').read(); open('model', 'w'); print('epoch 3 loss=2\\nepoch 4 loss=1')"
    write(root, {"train.py": source, "model": "old"})

    assert losses(bench.run(held(root, command="python train.py"))) == {3: 2, 4: 1}


def test_a_link_to_a_file_of_its_own_still_leads_there_afterwards(bench, root):
    source = "import os; open('2.pt', 'w').write('x'); os.symlink(os.path.abspath('2.pt'), 'best.pt'); print('loss=1')"
    write(root, {"train.py": source})

    bench.run(held(root, command="python train.py"), epochs=1)

    assert contents(bench.folder.workdir(0).path) == {"2.pt": "x", "best.pt": "x"}
