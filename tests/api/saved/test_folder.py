"""What a saved folder holds, and what is refused on the way in and out."""

import collections
import concurrent.futures
import hashlib
import itertools
import json
import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from oracle import assert_close
from torch import nn

import explorer
from explorer import ExplorerError
from explorer.api.saved import folder as saved_folder

pytestmark = pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")


@pytest.fixture
def program():
    return explorer.trace(nn.Linear(3, 2), torch.ones(3)).compile("cpu")


@pytest.fixture
def saved(program, tmp_path):
    program.save(tmp_path / "saved")
    return tmp_path / "saved"


def run_with_iree(folder, *inputs):
    for index, tensor in enumerate(inputs):
        numpy.save(folder.parent / f"in {index}.npy", tensor.numpy())
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [folder / "run.sh", *(f"in {index}.npy" for index in range(len(inputs)))]
    subprocess.run(command, cwd=folder.parent, env=os.environ | {"PATH": path}, check=True)
    return [torch.from_numpy(numpy.load(x)) for x in sorted(folder.parent.glob("output*.npy"))]


def edit(folder, name, change):
    """Changes a file as another writer might have written it, checksum and all."""
    data = change((folder / name).read_bytes())
    (folder / name).write_bytes(data)
    if name != "manifest.json":
        manifest = json.loads((folder / "manifest.json").read_text())
        manifest["files"][name] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        (folder / "manifest.json").write_text(json.dumps(manifest))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_network_runs_loaded_with_iree_alone_and_on_other_devices(tmp_path):
    """Its layers are large enough for the CPU's own kernel. ResNet-18 is in the benchmark."""
    convolution = nn.Conv2d(16, 64, 3, padding=2, stride=2, dilation=(1, 2), groups=2)
    model = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(2), nn.Linear(272, 256))
    x = torch.randn(2, 16, 32, 32)
    program = explorer.trace(model, x).compile("cpu")
    assert sum(d.kernel.startswith("packed_") for d in program.dispatches) == 2
    program.save(tmp_path / "net")
    (by_iree,) = run_with_iree(tmp_path / "net", x)
    loaded = explorer.load(tmp_path / "net")(x)
    moved = [explorer.load(tmp_path / "net", d, recompile=True)(x) for d in ("vulkan", "mlir-jit")]
    assert_close([by_iree, loaded, *moved], [model(x)] * 4, atol=1e-5, rtol=0)
    weights = safetensors.torch.load_file(tmp_path / "net" / "weights.safetensors")
    assert torch.equal(weights["0.weight"], convolution.weight)


def test_the_command_gives_results_then_writes_then_checks(tmp_path, device):
    table, mask = nn.Embedding(4, 3), torch.tensor([True, False, True])

    def function(unused, ids, pixels):
        rows = table(ids)
        return {"rows": rows * mask, "ids": ids, "positive": rows > 0, "pixels": pixels.add_(100)}

    folder = tmp_path / "it's $(a) folder"
    example = (torch.ones(1), explorer.dynamic(torch.tensor([0, 1]), 0), torch.ones(2).byte())
    explorer.trace(function, *example).compile(device).save(folder)
    inputs = (torch.ones(1), torch.tensor([3, 1, 0]), torch.tensor([1, 100]).byte())
    outputs = [x.byte() if x.dtype == torch.int8 else x for x in run_with_iree(folder, *inputs)]
    assert_close(outputs, [*function(*inputs).values(), inputs[2], torch.tensor(False)])
    assert run_with_iree(folder, inputs[0], torch.tensor([4]))[-1].item() is True
    assert "# Writes output2.npy: result['positive']" in (folder / "run.sh").read_text()


def test_the_command_takes_any_name_of_a_weight_or_a_folder(tmp_path):
    names = ["entrée", 'say "a"', "a\\", "a\\\\", "two\nlines\t\x1b\0", "__metadata__", "a::b, {c}"]
    model = nn.Sequential(collections.OrderedDict((name, nn.Linear(3, 3)) for name in names))
    x, earlier = torch.randn(2, 3), tmp_path / "net"
    explorer.trace(model, x).compile("vmvx").save(earlier)
    environment = os.environ | {"PATH": f"../../bin{os.pathsep}{os.defpath}", "CDPATH": "/"}
    (tmp_path / "bin").symlink_to(Path(sys.executable).parent)
    for name in ("me@lab", "-x", " padded ", "lr=0.1,wd=2", "line\n", "$(a) 'b\" *\\"):
        work = tmp_path / "work" / name
        work.mkdir(parents=True)
        earlier = earlier.rename(work / name)
        numpy.save(work / name / "x.npy", x.numpy())
        (work / "link.sh").symlink_to(earlier / "run.sh")
        for script in (f"{name}/run.sh", earlier / "run.sh", "link.sh"):
            command = ["sh", "--", script, f"{name}/x.npy"]
            subprocess.run(command, cwd=work, env=environment, check=True)
            assert_close(torch.from_numpy(numpy.load(work / "output0.npy")), model(x))
            (work / "output0.npy").unlink()


def test_the_command_takes_zeros_for_inputs_that_are_left_out(tmp_path):
    program = explorer.trace(lambda x, y: x + y + 1, torch.ones(2), torch.ones(())).compile("vmvx")
    program.save(tmp_path / "saved")
    assert_close(run_with_iree(tmp_path / "saved"), [torch.ones(2)])


def test_a_program_that_needs_the_host_has_no_command(tmp_path):
    explorer.trace(lambda x: x + torch.rand(2), torch.ones(2)).compile("vmvx").save(tmp_path)
    assert "segment0.vmfb" in contents(tmp_path) and "run.sh" not in contents(tmp_path)


@explorer.python_op
def smooth(x):
    return x


WEIGHT = nn.Parameter(torch.ones(2))


@pytest.mark.parametrize(
    ("function", "args", "options", "message"),
    [
        (lambda x: smooth(x), (), {}, r"(?s)python.smooth needs a Python function.*smooth\(x\)"),
        (torch.neg, (), {"kernels": {"aten.neg": abs}}, "aten.neg needs a Python function"),
        (lambda x, f: f(x), (lambda x: x,), {}, "its argument f holds a function"),
        (lambda x: (x, print), (), {}, "its result holds a builtin_function"),
        (lambda x, y: y + WEIGHT, (WEIGHT,), {}, "reaches its argument y directly"),
    ],
)
def test_what_another_process_could_not_run_is_refused(tmp_path, function, args, options, message):
    program = explorer.trace(function, torch.ones(2), *args).compile("vmvx", **options)
    with pytest.raises(ExplorerError, match=message):
        program.save(tmp_path / "saved")
    assert not contents(tmp_path)


def test_a_program_without_values_is_refused(tmp_path):
    computation = explorer.trace(nn.Linear(3, 2, device="meta"), torch.ones(3, device="meta"))
    with pytest.raises(ExplorerError, match="meta device"):
        computation.compile("cpu").save(tmp_path)


def test_a_host_op_of_another_library_is_named_when_it_is_missing(tmp_path):
    @torch.library.custom_op("saved_test::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    halve.register_fake(torch.empty_like)
    with pytest.warns(UserWarning, match=r"runs saved_test.halve in PyTorch"):
        explorer.trace(halve, torch.ones(1)).compile("vmvx").save(tmp_path)
    assert explorer.load(tmp_path)(torch.ones(1)) == 0.5
    edit(tmp_path, "program.json", lambda data: data.replace(b"saved_test", b"absent"))
    with pytest.raises(ExplorerError, match=r"absent.halve.*Import the library"):
        explorer.load(tmp_path)


def test_saving_again_replaces_the_program_and_keeps_other_files(saved):
    (saved / "notes.txt").write_text("mine")
    earlier = explorer.load(saved)
    expected = earlier(torch.ones(3))
    explorer.trace(lambda x: x, torch.ones(1)).compile("vmvx").save(saved)
    assert explorer.load(saved)(torch.ones(1)) == 1
    assert contents(saved)["notes.txt"] == b"mine" and "segment0.vmfb" not in contents(saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert torch.equal(earlier(torch.ones(3)), expected)


def test_a_save_that_fails_leaves_the_earlier_program(saved):
    before = contents(saved)
    other = explorer.trace(nn.Linear(3, 2), torch.ones(3)).compile("cpu")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(ExplorerError, match=r"cannot be saved.*File too large"):
            other.save(saved)
        with pytest.raises(ExplorerError, match="File too large"):
            other.save(saved.with_name("new"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(saved) == before and list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_the_folder_and_the_permissions_of_all_in_it(program, tmp_path):
    folder = tmp_path / "private"
    folder.mkdir(0o700)
    identity = folder.stat().st_ino
    program.save(folder)
    (folder / "weights.safetensors").chmod(0o640)
    program.save(folder)
    assert (folder.stat().st_ino, folder.stat().st_mode & 0o777) == (identity, 0o700)
    assert (folder / "weights.safetensors").stat().st_mode & 0o777 == 0o640


def test_the_users_file_is_set_aside_when_a_new_program_needs_its_name(program, tmp_path):
    explorer.trace(lambda x: x + torch.rand(1), torch.ones(1)).compile("vmvx").save(tmp_path)
    (tmp_path / "run.sh").write_text("mine")
    (tmp_path / "run.sh.earlier").write_text("mine too")
    program.save(tmp_path)
    assert {b"mine", b"mine too"} <= set(contents(tmp_path).values())
    assert b"iree-run-module" in contents(tmp_path)["run.sh"]


OLD = {"a": b"old a", "gone": b"old", "run.sh": b"old script"}
NEW = {"a": b"new a", "b": b"new b", "run.sh": b"new script"}


def save_until(step, folder, at_that_step):
    """Calls `at_that_step` before so many lines of the writing have run. True if it got there."""
    steps, own = itertools.count(), (saved_folder.__file__, explorer.files.__file__)

    def on_line(frame, event, _):
        if frame.f_code.co_filename in own:
            if event == "line" and next(steps) == step:
                at_that_step()
            return on_line

    def save():
        sys.settrace(on_line)
        saved_folder.write(folder, {}, NEW)

    # Raising from a trace function can leave its thread with an exception in hand.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(save).exception(), KeyboardInterrupt | None)
    return next(steps) > step


def test_an_interrupt_or_a_kill_at_any_line_leaves_the_old_or_the_new_program(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # for speed
    folder, killed, seen = tmp_path / "net", tmp_path / "killed", []

    def interrupt():
        shutil.copytree(folder, killed)  # what a kill would leave
        raise KeyboardInterrupt

    for step in itertools.count():
        saved_folder.write(folder, {}, OLD)
        (folder / "notes").write_text("mine")
        if not save_until(step, folder, interrupt):
            break
        for left in (folder, killed):
            seen.append(saved_folder.Folder(left).read_all())
            assert seen[-1] in (OLD, NEW) and (left / "notes").read_text() == "mine"
            if (left / "run.sh").exists():
                present = {x.name: x.read_bytes() for x in left.iterdir() if x.is_file()}
                assert OLD.items() <= present.items() or NEW.items() <= present.items()
        assert set(os.listdir(folder)) == {*seen[-2], "manifest.json", "notes"}
        for left in (folder, killed):
            saved_folder.write(left, {}, OLD)
            assert set(os.listdir(left)) == {*OLD, "manifest.json", "notes"}
            shutil.rmtree(left)
    assert step > 100 and OLD in seen and NEW in seen


def test_saves_that_race_leave_one_whole_program(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: saved_folder.write(tmp_path / "net", {}, x), [OLD, NEW] * 8))
    assert saved_folder.Folder(tmp_path / "net").read_all() in (OLD, NEW)


def test_savers_with_caches_of_their_own_take_turns(tmp_path, monkeypatch):
    saved_folder.write(folder := tmp_path / "net", {}, OLD)
    fill, others = saved_folder._fill, []

    def fill_as_another_saver_starts(*arguments):
        monkeypatch.setattr(saved_folder, "_fill", fill)
        for name in ("EXPLORER_CACHE", "XDG_CACHE_HOME"):
            monkeypatch.setenv(name, str(tmp_path / "other cache"))
        others.append(pool.submit(saved_folder.write, folder, {}, OLD))
        assert concurrent.futures.wait(others, 0.3).not_done
        fill(*arguments)

    monkeypatch.setattr(saved_folder, "_fill", fill_as_another_saver_starts)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        saved_folder.write(folder, {}, NEW)
    others[0].result()
    assert contents(folder).keys() == {*OLD, "manifest.json"}
    assert saved_folder.Folder(folder).read_all() == OLD


def test_a_save_at_any_line_of_a_load_gives_the_old_or_the_new_program(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # for speed
    versions = [
        x | {"weights.safetensors": {"w": torch.tensor(n)}} for n, x in enumerate([OLD, NEW])
    ]
    own, seen = (saved_folder.__file__, saved_folder.weights.__file__), set()

    def on_line(frame, event, _):
        if frame.f_code.co_filename in own:
            if event == "line" and next(steps) == step:
                saved_folder.write(tmp_path, {}, versions[1])
            return on_line

    for step in itertools.count():
        saved_folder.write(tmp_path, {}, versions[0])
        steps, tracer = itertools.count(), sys.gettrace()
        sys.settrace(on_line)
        try:
            loaded = saved_folder.Folder(tmp_path).read_all()
        finally:
            sys.settrace(tracer)
        seen.add(versions.index(loaded))
        if next(steps) <= step:
            break
    assert seen == {0, 1}


def test_what_a_killed_saver_leaves_is_open_to_the_folders_other_users(tmp_path, monkeypatch):
    (folder := tmp_path / "shared").mkdir()
    folder.chmod(0o2770)
    fill, modes = saved_folder._fill, {}

    def note_modes(*arguments):
        modes.update((x.name, x.stat().st_mode & 0o777) for x in folder.iterdir())
        fill(*arguments)

    monkeypatch.setattr(saved_folder, "_fill", note_modes)
    saved_folder.write(folder, {}, OLD)
    assert modes == {".explorer-draft": 0o770, ".explorer-lock": 0o666}


def test_a_lock_file_that_stays_closed_to_us_is_replaced(tmp_path, monkeypatch):
    """Root may open any file, so the refusal is made up."""
    (lock := tmp_path / ".explorer-lock").write_text("another user's")

    def refusing(path, *arguments, open=os.open, **options):
        if path == str(lock) and lock.exists() and lock.stat().st_size:
            raise PermissionError
        return open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", refusing)
    monkeypatch.setattr("explorer.api.saved.lock._ATTEMPTS", 2)
    saved_folder.write(tmp_path, {}, OLD)
    assert contents(tmp_path).keys() == {*OLD, "manifest.json"}


def test_loading_writes_nothing(saved):
    saved.chmod(0o555)
    changed = saved.stat().st_mtime_ns
    explorer.load(saved)
    assert saved.stat().st_mtime_ns == changed
    saved.chmod(0o755)


def test_weights_of_any_type_and_shape_come_back_aligned(tmp_path):
    tensors = {
        str(x): torch.arange(15).view(3, 5).to(x) for x in (torch.bool, torch.bfloat16, torch.int64)
    }
    tensors |= {"empty": torch.ones(0, 2), "scalar": torch.tensor(0.5)}
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    saved_folder.write(folder, {}, {"weights.safetensors": tensors})
    loaded = saved_folder.Folder(folder).read_all()["weights.safetensors"]
    assert_close(loaded, tensors)
    assert not any(x.data_ptr() % 64 for x in loaded.values())


def peak_growth(action):
    def kilobytes(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kilobytes("VmRSS")
    action()
    return 1024 * (kilobytes("VmHWM") - before)


def test_saving_and_loading_make_no_second_copy_of_the_weights(tmp_path):
    table, ids = nn.Embedding(2**14, 2**10), torch.tensor([1, 2])
    program = explorer.trace(table, ids).compile("cpu")
    assert peak_growth(lambda: program.save(tmp_path)) < 0.4 * table.weight.nbytes
    assert peak_growth(lambda: explorer.load(tmp_path)(ids)) < 1.4 * table.weight.nbytes


def test_nothing_but_a_saved_program_is_overwritten(program, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    for target in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(ExplorerError, match=r"not a saved program|Not a directory"):
            program.save(target)
    assert contents(tmp_path) == {"manifest.json": b'{"name": "a web app"}'}


def test_any_truncated_or_missing_file_is_named(saved, tmp_path):
    for name, data in contents(saved).items():
        copy = shutil.copytree(saved, tmp_path / f"without {name}")
        (copy / name).write_bytes(data[: len(data) // 2])
        with pytest.raises(ExplorerError, match=f"/{name} is truncated"):
            explorer.load(copy)
        (copy / name).unlink()
        with pytest.raises(ExplorerError, match=f"/{name} is missing|has no {name}"):
            explorer.load(copy)


def test_a_changed_weight_is_noticed(saved):
    data = (saved / "weights.safetensors").read_bytes()
    (saved / "weights.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(ExplorerError, match=r"weights.safetensors is damaged"):
        explorer.load(saved)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("manifest.json", b'"version": 2', b'"version": 3', "version 3, which is newer"),
        ("manifest.json", b"explorer program", b"other", "not a file of the format"),
        ("manifest.json", b'"device": "cpu"', b'"device": "cuda"', "was compiled for cuda"),
        ("manifest.json", b'"device": "cpu"', b'"device": "vulkan"', "for the cpu device"),
        ("manifest.json", b'"graph.mlir"', b'"../graph.mlir"', "is missing"),
        ("program.json", b'"segments"', b'"parts"', "not well formed"),
        ("segment0.vmfb", b"-fma4", b"+fma4", "a processor with fma4.*recompile=True"),
    ],
)
def test_a_program_from_elsewhere_is_refused(saved, name, old, new, message):
    edit(saved, name, lambda data: data.replace(old, new))
    with pytest.raises(ExplorerError, match=message):
        explorer.load(saved)


def test_another_device_needs_recompiling(program, saved):
    with pytest.raises(ExplorerError, match=r"for the cpu device, not for vulkan.*recompile=True"):
        explorer.load(saved, "vulkan")
    moved = explorer.load(saved, "vulkan", recompile=True)
    assert moved.device.name == "vulkan"
    assert_close(moved(torch.ones(3)), program(torch.ones(3)))
    moved.save(saved)
    vmfb = next(saved.rglob("*.vmfb")).relative_to(saved).as_posix()
    edit(saved, vmfb, lambda data: data.replace(b"counts = [65535,", b"counts = [99999,"))
    with pytest.raises(ExplorerError, match=r"more than the 65,535 workgroups.*recompile=True"):
        explorer.load(saved)


def test_a_file_cannot_have_code_imported_or_evaluated(saved, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    described = json.loads((saved / "program.json").read_text())

    def load_with_result(constant):
        described["call"]["result"] = {"constant": constant}
        edit(saved, "program.json", lambda _: json.dumps(described).encode())
        return explorer.load(saved)

    assert (
        load_with_result({"type": {"class": "A", "module": "planted"}})(torch.ones(3)).__name__
        == "A"
    )
    for function in ("sympify", "Add"):
        with pytest.raises(ExplorerError, match="not well formed"):
            load_with_result({"sympy": [function, "__import__('planted')"]})
