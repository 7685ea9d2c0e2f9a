"""A kernel is tried before its first call in anyone's loop, once for a card and its versions."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from standins import pretend_cuda
from torch.utils.checkpoint import checkpoint

import fastdg
from fastdg._shared import _backends, _trials, _verdicts
from fastdg._shared._cases import CASES, judge
from fastdg.cli import check
from fastdg.kernels import _launch, _plan, contrast
from fastdg.losses import _contrast

pytestmark = pytest.mark.untried
CARD = torch.device("cuda", 0)
KERNELS = {op: "native" if op in _backends.NATIVE_ON_CUDA else "triton" for op in _backends.SERVES}


@pytest.fixture(autouse=True)
def trials(monkeypatch):
    """The kinds that have been tried."""
    held, run = [], _trials.run
    monkeypatch.setattr(_trials, "run", lambda kind, device: held.append(kind) or run(kind, device))
    for op, backend in KERNELS.items():
        if reason := _backends.why_not(backend, CARD, op):
            pytest.skip(reason)
    yield held
    new_process()


def new_process():
    _backends.forget()
    _verdicts._software.cache_clear()
    _plan.plan_for.cache_clear()


@pytest.fixture
def sabotage(monkeypatch):
    """Each of Triton's launches for which `when` holds then raises `error`, or reads a wrong first argument."""
    launch = _launch.launch

    def start(when=lambda kernel, *args: True, error=None):
        def faulty(kernel, grid, first, /, *args, **options):
            if not when(kernel, first, *args):
                return launch(kernel, grid, first, *args, **options)
            if error:
                raise error
            return launch(kernel, grid, 1.5 * first.flip(0) if first.is_floating_point() else first, *args, **options)

        _plan.plan_for.cache_clear()
        monkeypatch.setattr(_launch, "launch", faulty)
        monkeypatch.setattr(_plan, "why_not_replayed", lambda device: "the launches are watched")

    return start


def is_right(op="supcon", backend="auto", width=16):
    case = CASES[op]
    arguments = case.arguments(width, CARD)
    return judge(case.answer(arguments, backend), case.expected(arguments))[0] == "ok"


def batch(width=16, dtype=torch.float32, rows=12):
    return torch.randn(rows, width, device=CARD, dtype=dtype, requires_grad=True), torch.arange(rows, device=CARD) % 3


@pytest.mark.parametrize("op", [op for op in KERNELS if op != "match_balanced"])
def test_a_first_call_is_tried_and_a_sound_kernel_passes(op, trials):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(slower path|untried)")
        assert is_right(op) and is_right(op)
    assert [_verdicts.stored(kind, CARD) for kind in trials] == ["passed"]
    assert _backends.used[op] == KERNELS[op]


@pytest.mark.parametrize("op", ["supcon", "mmd", "coral", "match_distance", "neighbours"])
def test_a_wrong_kernel_is_caught_in_a_users_loop_and_in_later_processes(op, sabotage, trials):
    sabotage()
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert is_right(op) and is_right(op)
        assert sum(f"{op} takes PyTorch's slower path" in str(warning.message) for warning in caught) == 1
        assert _backends.used[op] == "torch" and len(trials) == 1
        with pytest.raises(RuntimeError, match=r"cannot use backend='triton'.*wrong answer"):
            is_right(op, "triton")
        new_process()


def test_a_loss_that_is_wrong_only_when_repeated_is_caught(monkeypatch):
    run, seen = _plan.Plan.run, []

    def repeated_wrongly(plan, args):
        loss, gradients = run(plan, args)
        seen.append(plan)
        return loss * seen.count(plan), gradients

    monkeypatch.setattr(_plan.Plan, "run", repeated_wrongly)
    with pytest.warns(RuntimeWarning, match="wrong answer"):
        assert is_right()


def test_a_new_process_tries_again_only_for_another_card_or_version(trials, monkeypatch, tmp_path):
    sources, kernel = _verdicts._sources(), tmp_path / "kernel.py"
    assert {"contrast.py", "_trials.py"} <= {path.name for path in sources}
    kernel.write_text("edited")
    monkeypatch.setattr(_trials, "_verdict", lambda kind, device: "passed")
    changes = [
        (torch.cuda, "get_device_name", lambda device=None: "Another GPU"),
        (_verdicts, "_driver", lambda: "999.1"),
        (torch.version, "cuda", "99.0"),
        (torch, "__version__", "9.9.9"),
        (pytest.importorskip("triton"), "__version__", "9.9.9"),
        (_verdicts.metadata, "version", lambda name: "9.9.9"),
        (_verdicts, "_sources", lambda: [*sources, kernel]),
    ]
    for count, change in enumerate([None, *changes], 1):
        if change:
            monkeypatch.setattr(*change)
        for _ in range(2):
            new_process()
            assert _backends.choose_for_loss("supcon", "auto", batch()[0]) == "triton"
            assert len(trials) == count


def test_calls_that_take_other_kernels_have_trials_of_their_own(trials, monkeypatch, request):
    monkeypatch.setattr(_trials, "_verdict", lambda kind, device: "passed")

    def is_new(*sizes):
        before = len(trials)
        _backends.choose_for_loss("infonce", "auto", batch(*sizes)[0])
        return len(trials) > before

    assert is_new(16) and not is_new(64) and not is_new(32, torch.float32, 1024)
    assert is_new(65) and is_new(128) and is_new(256) and is_new(512) and is_new(1024) and not is_new(2048)
    assert is_new(512, torch.float32, 1025) and is_new(16, torch.bfloat16)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert is_new(16)


@pytest.mark.parametrize(
    ("op", "options", "switches"),
    [
        ("infonce", lambda ids: {"domains": ids % 2, "tau": 0.005}, {"domains", "extreme tau"}),
        ("supcon", lambda ids: {"tau": torch.full((), 0.1, device=CARD)}, {"learnt tau"}),
        ("infonce", lambda ids: {"domains": ids % 2, "mask": ids > 0}, {"domains", "mask"}),
        ("supcon", lambda ids: {"mask": ids > 0}, {"mask"}),
        ("coral", lambda ids: {"mask": ids > 0}, {"mask"}),
        ("mmd", lambda ids: {"gammas": [0.1, 1.0]}, {"2 gammas"}),
        (
            "mmd",
            lambda ids: {"gammas": torch.ones(2, device=CARD), "relative": True, "unbiased": True, "mask": ids > 0},
            {"2 gammas", "gammas in a tensor", "relative", "unbiased", "mask"},
        ),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_options_that_are_compiled_in_are_tried(op, options, switches, dtype, trials):
    features, ids = batch(16, dtype)
    getattr(fastdg, op)(features, ids, **options(ids))
    assert [set(kind.switches) for kind in trials] == [switches] and _backends.used[op] == "triton"


def test_mmd_of_one_column_has_a_trial_of_its_own(trials):
    features, ids = batch(16, torch.float32)
    fastdg.mmd(features[:, :1], ids)
    assert [kind.switches for kind in trials] == [("one column",)] and _backends.used["mmd"] == "triton"


def test_the_kernels_switch_at_the_sizes_that_trials_expect():
    assert (contrast.BOUNDED_TAUS, contrast.FEW_ENTRIES) == (_contrast.USUAL_TAUS, _verdicts.MOST_IN_A_SMALL_CALL)
    assert {width for *_, width in contrast.NARROW} | {contrast.SHORT_WIDTH} == set(_verdicts.WIDTH_CLASSES)


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"[]", b'{"kind": 1, "verdict": "passed"}', None])
def test_a_damaged_or_unwritable_cache_costs_only_another_trial(damage, trials, cache_folder, monkeypatch):
    monkeypatch.setattr(_trials, "_verdict", lambda kind, device: "passed")
    if damage is None:
        cache_folder.write_text("a file, where the folder should be")
    for count in (1, 2):
        assert _backends.choose_for_loss("supcon", "auto", batch()[0]) == "triton"
        assert _backends.choose_for_loss("supcon", "auto", batch()[0]) == "triton" and len(trials) == count
        for file in cache_folder.glob("*/*"):
            file.write_bytes(damage)
        new_process()


def test_a_lack_of_memory_is_no_verdict(sabotage, trials):
    sabotage(error=torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.warns(RuntimeWarning, match="until its triton kernel can be tried"):
        assert is_right()
    assert _backends.used["supcon"] == "torch" and _verdicts.stored_kinds(CARD) == []
    sabotage(lambda *_: False)
    assert is_right() and _backends.used["supcon"] == "triton" and len(trials) == 2


def test_a_trial_that_never_finishes_is_given_up_for_the_process(sabotage, trials):
    sabotage(error=OSError("No space left on device"))
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert all(is_right() for _ in range(_backends.ATTEMPTS + 2))
    assert len(trials) == _backends.ATTEMPTS and _verdicts.stored_kinds(CARD) == []


def captured(monkeypatch, features, labels):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        return fastdg.supcon(features, labels)


def compiled(monkeypatch, features, labels):
    if not pretend_cuda.installed():
        return torch.compile(fastdg.supcon, fullgraph=True, backend="aot_eager")(features, labels)
    # The compiler sees through the pretend GPU. This is the call that its graph makes.
    op = torch.ops.fastdg.contrast.default
    return op(features, True, 0.1, labels, None, None, "supcon", True, None, "auto", None)[0]


@pytest.mark.parametrize("call", [captured, compiled])
def test_nothing_is_tried_in_a_capture_or_a_compiled_graph_but_a_verdict_holds(call, sabotage, trials, monkeypatch):
    features, labels = batch()
    sabotage()
    with pytest.warns(RuntimeWarning, match="runs untried"):
        call(monkeypatch, features, labels)
    assert not trials and _backends.used["supcon"] == "triton"
    with pytest.warns(RuntimeWarning, match="wrong answer"):
        expected = fastdg.supcon(features, labels)
    assert call(monkeypatch, features, labels) == expected
    new_process()
    with pytest.warns(RuntimeWarning, match="wrong answer"):
        assert call(monkeypatch, features, labels) == expected
    assert len(trials) == 1


@pytest.mark.parametrize("setting", ["inference", "autocast", "defaults", "checkpoint", "no waits"])
def test_a_trial_neither_feels_nor_changes_the_callers_state(setting, trials, request):
    features, labels = batch()
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    if setting == "checkpoint":  # It counts the tensors that are saved.
        checkpoint(fastdg.supcon, features, labels, use_reentrant=False, preserve_rng_state=False).backward()
    elif setting == "no waits":
        request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode(0))
        torch.cuda.set_sync_debug_mode("error")
        fastdg.supcon(features, labels)
        assert torch.cuda.get_sync_debug_mode() == 2
        torch.cuda.set_sync_debug_mode(0)
    elif setting == "defaults":
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
        torch.set_default_dtype(torch.float16)
        with torch.device("meta"):
            _backends.choose_for_loss("supcon", "auto", features)
    else:
        with torch.inference_mode() if setting == "inference" else torch.autocast("cpu"):
            fastdg.supcon(features, labels)
    assert [_verdicts.stored(kind, CARD) for kind in trials] == ["passed"]
    assert torch.equal(states[0], torch.get_rng_state()) and torch.equal(states[1], torch.cuda.get_rng_state())


def test_threads_share_one_trial_and_all_wait_for_it(sabotage, trials):
    sabotage()
    with pytest.warns(RuntimeWarning, match="wrong answer"), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, ["supcon"] * 4))
    assert len(trials) == 1


def test_fastdg_check_tries_afresh_what_the_cache_holds(sabotage, trials, monkeypatch):
    monkeypatch.setattr(check, "WIDTHS", (16,))
    features, labels = batch(16, torch.float16)
    sabotage(lambda kernel, first, *_: first.dtype == torch.float16 and kernel.__name__ == "prepare_kernel")
    with pytest.warns(RuntimeWarning, match="wrong answer"):
        fastdg.supcon(features, labels)
    status, detail = check.attempt(CASES["supcon"], "cuda", "triton", "supcon")
    assert status == "FAILED" and "float16" in detail
    sabotage(lambda *_: False)
    assert check.attempt(CASES["supcon"], "cuda", "triton", "supcon")[0] == "ok"
    new_process()
    count = len(trials)
    fastdg.supcon(features, labels)
    assert _backends.used["supcon"] == "triton" and len(trials) == count


@pytest.mark.parametrize(("reason", "words"), [(None, "replayed from plans"), ("it is new", "because it is new")])
def test_fastdg_check_says_how_kernels_are_launched(reason, words, monkeypatch, capsys):
    monkeypatch.setattr(_plan, "why_not_replayed", lambda device: reason)
    monkeypatch.setattr(check, "attempts", lambda cases, devices: [])
    assert check.main(check.argparse.ArgumentParser(), ["--device", "cuda"]) == 0
    assert words in capsys.readouterr().out
