import weakref

from jitnet.engine import workspaces


def test_a_block_is_reused_only_once_it_is_let_go():
    pool = workspaces.WorkspacePool()
    first = pool.take(8192)
    address = first.ctypes.data
    second = pool.take(8192)
    assert second.ctypes.data != address
    del first
    assert pool.take(6000).ctypes.data == address


def test_idle_blocks_stay_within_the_most_that_was_in_use(monkeypatch):
    monkeypatch.setattr(workspaces, "_SPARE_BYTES", 0)
    pool = workspaces.WorkspacePool()
    large = weakref.ref(pool.take(1 << 20).base)
    assert large() is not None
    small = weakref.ref(pool.take(1 << 12).base)
    assert large() is None
    pool.take(3 << 11)  # which outgrows the small one
    assert small() is None


def test_a_much_larger_block_serves_only_its_last_user():
    pool, user = workspaces.WorkspacePool(), object()
    sizes = [len(pool.take(size, each)) for size, each in ((1 << 20, user), (1 << 16, user), (1 << 16, object()))]
    assert sizes == [1 << 20, 1 << 20, 1 << 16]
