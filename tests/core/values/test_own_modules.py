"""The user's own modules on a worker that cannot see them."""

import importlib
import os
import shutil
import sys
import textwrap

import pytest

import dataset_client as dc
from dataset_core.code_digest import is_own_file
from dataset_core.plan import shipping
from dispatcher import DispatchServer
from worker import WorkerServer


@pytest.fixture(scope="module")
def remote():
    with DispatchServer() as dispatcher, WorkerServer(dispatcher.target, processes=1, search_path=()):
        yield dispatcher.target


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files, which only this process has on its path."""
    folder, before = tmp_path / "project", set(sys.modules)

    def write(**files):
        for name, text in files.items():
            path = folder / name.replace("__txt", ".txt").replace("__", "/").replace("INIT", "__init__")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(path.suffix or ".py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return folder

    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]


def value_of(function, service, remove=None, **options):
    """What it gives on the worker, once the folder `remove` is gone."""
    record = dc.register_dataset(service, dc.range(1).map(function), **options)
    if remove:
        shutil.rmtree(remove)
    with dc.from_dataset_id("distributed_epoch", service, record) as dataset:
        return next(iter(dataset))["v"]


def test_caches_dispatch_locks_data_and_late_imports(project, remote):
    folder = project(
        pkg__INIT="",
        pkg__words__txt="abc",
        pkg__late="from .base import Thing\ndef make(): return Thing()",
        pkg__base="class Thing: pass",
        pkg__plugin="NAME = 'plug'",
        pkg__ops="""
            import functools, importlib, pathlib, threading
            from importlib import resources
            from .base import Thing
            LOCK, FILES = threading.Lock(), {"words": pathlib.Path(__file__).parent / "words.txt"}
            @functools.lru_cache
            def words(): return FILES["words"].read_text() + (resources.files("pkg") / "words.txt").read_text()
            @functools.singledispatch
            def kind(value): return "other"
            @kind.register
            def _(value: Thing): return "thing"
            def make(suffix):
                def f(row):
                    from . import late
                    with LOCK:
                        plugin = importlib.import_module("pkg." + suffix)
                        return {"v": " ".join([words(), kind(late.make()), kind(1), kind(1.0), plugin.NAME])}
                return f
        """,
    )
    ops = importlib.import_module("pkg.ops")
    ops.kind.register(int, lambda value: "int")
    assert value_of(ops.make("plugin"), remote, folder) == "abcabc thing int other plug"


def test_what_the_program_set_after_the_import_is_kept(project, remote):
    project(
        ops="""
            import dataclasses
            SCALE, TABLE = 1, {}
            @dataclasses.dataclass
            class Config:
                size: int = 2
                shift = 0
                def name(self): return 0
            def helper(): return 0
            def f(row, extra=0):
                return {"v": [SCALE, TABLE["a"], Config().size, Config.shift, Config().name(), helper(), extra]}
        """
    )
    ops = importlib.import_module("ops")
    ops.SCALE, ops.TABLE["a"], ops.Config.shift, ops.f.__defaults__ = 3, 4, 5, (8,)
    ops.Config.name, ops.helper = lambda self: 6, lambda: 7
    assert value_of(ops.f, remote).tolist() == [3, 4, 2, 5, 6, 7, 8]


def test_a_worker_needs_only_what_the_function_uses(project, remote, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", type(sys)("only_here"))
    folder = project(a__txt="7")
    monkeypatch.chdir(folder)
    project(
        ops="""
            import only_here, pathlib
            N = int(pathlib.Path("a.txt").read_text())
            def f(row): return {"v": N}
            def g(row): return only_here.x
        """
    )
    ops = importlib.import_module("ops")
    assert value_of(ops.f, remote) == 7
    with pytest.raises(dc.ShippingError, match="'only_here'"):
        value_of(ops.g, remote)


def test_an_edit_is_never_mixed_with_what_was_imported(project, remote):
    text = """
        import functools
        V = {0}
        @functools.cache
        def fib(n): return {1} if n < 2 else fib(n - 1) + fib(n - 2)
        def f(row, d={0}): return {{"v": [V, fib(3), d]}}
    """

    def late(row):
        import ops

        return ops.f(row)

    project(ops=text.format(1, 1))
    ops = importlib.import_module("ops")
    codes = shipping.code_of(dc.range(1).map(ops.f).map(late).plan.stages)
    for edit in ((20, 1), (20, 20)):
        project(ops=text.format(*edit))
        assert value_of(ops.f, remote).tolist() == [1, 3, 1]
    with pytest.raises(dc.ShippingError, match=r"ops\.py has been edited"):
        value_of(late, remote)
    project(ops=text.format(1, 20))
    importlib.reload(ops)
    assert value_of(ops.f, remote).tolist() == value_of(late, remote).tolist() == [1, 60, 1]
    assert not set(codes) & set(shipping.code_of(dc.range(1).map(ops.f).map(late).plan.stages))


def test_a_library_under_a_target_folder_travels_only_if_it_is_named(project, remote):
    folder = project(lib__INIT="def f(row): return {'v': 1}", mine="")
    (folder / "lib-1.0.dist-info").mkdir()
    (folder / "lib-1.0.dist-info" / "RECORD").write_text("lib/__init__.py,,\n")
    lib = importlib.import_module("lib")
    assert is_own_file(str(folder / "mine.py")) and not is_own_file(lib.__file__)
    with pytest.raises(dc.ShippingError, match=r"needs the module 'lib'.*py_modules=\['lib'\]"):
        value_of(lib.f, remote)
    for entry in (lib, "lib", folder / "lib"):
        assert value_of(lib.f, remote, py_modules=[entry]) == 1
    with pytest.raises(ValueError, match="py_modules has 'no_such'"):
        value_of(lib.f, remote, py_modules=["no_such"])


def test_env_is_set_before_any_import_and_never_shown(project, cluster, capfd):
    cluster.worker(1, search_path=())
    remote = cluster.target
    secret = "hunter2/\\x"
    project(
        ops="""
            import logging, os
            KEY = os.environ.get("KEY", "none")
            LOUD = KEY.upper()
            def f(row): return {"v": f"{LOUD} {os.environ['OMP_NUM_THREADS']}"}
            def g(row):
                logging.warning("using %s", KEY)
                raise ValueError(KEY, f"{KEY}")
        """
    )
    ops = importlib.import_module("ops")
    env = {"KEY": secret, "OMP_NUM_THREADS": "2"}
    with dc.distribute(dc.range(1).map(ops.f), remote, env=env) as dataset:
        assert next(iter(dataset))["v"] == f"{secret.upper()} 2"
        assert value_of(ops.f, remote) == "NONE 1"
        with pytest.raises(dc.UserFunctionError, match=r"<\$KEY>") as raised:
            value_of(ops.g, remote, env=env)
        with dc.registration.connect(remote) as connection:
            shown = [raised.value, dataset, dataset.stats(), connection.status(), capfd.readouterr()]
    for bad in ({"KEY": secret.encode()}, {f"KEY={secret}": ""}, [secret], {"KEY": f"{secret}\0"}):
        with pytest.raises((TypeError, ValueError), match="env") as raised:
            value_of(ops.f, remote, env=bad)
        shown.append(raised.value)
    assert "hunter2" not in repr(shown) and "using <$KEY>" in repr(shown)


def test_a_worker_without_processes_lends_its_own(cluster, tmp_path):
    (tmp_path / "plugin.py").write_text("import os\ndef get(): return os.environ['KEY']")
    cluster.worker()

    def f(row):
        import plugin

        return {"v": plugin.get()}

    assert value_of(f, cluster.target, py_modules=[tmp_path / "plugin.py"], env={"KEY": "1"}) == "1"
    cluster.close()
    assert "KEY" not in os.environ and "plugin" not in sys.modules
