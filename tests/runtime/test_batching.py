"""The map over clouds: threads on a CPU, and batches as on an accelerator."""

import contextlib
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcjax
from pcjax.models import numerics, registry
from pcjax.runtime import batching, callbacks, compat, hardware
from pcjax.training import presets
from tests.support import toys

ROWS = np.arange(100, dtype=np.float32)


@contextlib.contextmanager
def record_compilations():
  events = []

  def record_event(event, seconds, fun_name="", **_):
    if "backend_compile" in event and "_map_batch" in fun_name:
      events.append(event)

  jax.monitoring.register_event_duration_secs_listener(record_event)
  try:
    yield events
  finally:
    jax.monitoring.unregister_event_duration_listener(record_event)


def allocate_40_kb(row, shared, static):
  return jnp.sort(row * jnp.arange(10_000.0))[1]


@pytest.mark.parametrize("start", [0, 37, 99])
def test_rows_keep_their_order_and_compile_once(start):
  def double_row(row, shared, static):
    return 2 * row

  with record_compilations() as events:
    for rows in (ROWS, ROWS[:-1], ROWS):
      batches = list(batching.stream_rows(double_row, rows, start=start, batch_size=3))
  np.testing.assert_array_equal(np.concatenate(batches), 2 * ROWS[start:])
  assert len(events) == 1


@pytest.mark.cpu_only
@pytest.mark.skipif(hardware.get_core_count() < 2, reason="needs two cores")
def test_slow_row_does_not_block_other_workers():
  others_done = threading.Event()

  def wait_or_work(row):
    if row == 5:
      others_done.set()
    return np.bool_(row > 0 or others_done.wait(timeout=30))

  def map_row(row, shared, static):
    return callbacks.call_on_host(wait_or_work, jax.ShapeDtypeStruct((), bool), row)

  assert batching.map_rows(map_row, ROWS[:6]).all()


@pytest.mark.cpu_only
@pytest.mark.parametrize(
  ("memory_limit", "expected_sizes", "compilation_count"),
  [(10**9, [50], 1), (10**6, range(4, 26), 2), (1, [1], 2)],
)
def test_accelerator_batch_fits_memory_limit(
  accelerator, monkeypatch, memory_limit, expected_sizes, compilation_count
):
  monkeypatch.setattr(hardware, "get_memory_limit", lambda device=None: memory_limit)
  with record_compilations() as events:
    batches = list(batching.stream_rows(allocate_40_kb, ROWS, static=memory_limit))
  np.testing.assert_array_equal(np.concatenate(batches), ROWS)
  assert len(batches[0]) // jax.device_count() in expected_sizes
  assert len(events) == compilation_count


def test_worker_count_falls_with_memory_per_worker(monkeypatch):
  monkeypatch.setattr(hardware, "get_core_count", lambda: 64)
  monkeypatch.setattr(hardware, "get_memory_limit", lambda device=None: 10**9)
  assert [hardware.get_worker_count(10**n) for n in (3, 8, 10)] == [64, 10, 1]


@pytest.mark.cpu_only
@pytest.mark.parametrize(("is_present", "word"), [(True, "with"), (False, "without")])
def test_hardware_description_names_bfloat16_support(monkeypatch, is_present, word):
  monkeypatch.setattr(compat, "get_cpu_features", lambda: {"AVX512BF16": is_present})
  assert hardware.describe_hardware().endswith(f", {word} bfloat16")
  assert np.isfinite(numerics.get_fast_numerics().bfloat16_from) == is_present


def test_batched_and_sequential_runs_agree(monkeypatch):
  model, clouds = toys.make_smooth_model(), toys.make_clouds(5)
  arguments = pcjax.attacks.pgd, model, clouds, None, toys.KEY
  sequential = pcjax.run(*arguments, steps=3, batch_size=1)
  monkeypatch.setattr(hardware, "is_cpu", lambda: False)
  batched = pcjax.run(*arguments, steps=3)
  np.testing.assert_allclose(batched.points, sequential.points, atol=1e-5)


def lower_for_cuda(function, *arguments):
  traced = jax.jit(function).trace(*arguments)
  return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def empty_caches():
  """JAX's caches would mix programs that were traced for different platforms."""
  jax.clear_caches()
  yield
  jax.clear_caches()


@pytest.mark.slow
def test_every_attack_lowers_for_cuda_with_bfloat16(accelerator, empty_caches):
  model, prior = pcjax.load_model("pointnet"), pcjax.load_prior()
  batch = toys.make_clouds(2, 0, 1024), np.zeros(2, int), jax.random.split(toys.KEY)
  for name in toys.DISTINCT_ATTACKS:
    attack = pcjax.attacks.ATTACKS[name]
    spec, assets = pcjax.attacks.get_spec(attack), {"prior": prior, "surrogate": model}
    options = {key: assets[key] for key in assets.keys() & spec.assets}
    text = lower_for_cuda(jax.vmap(functools.partial(attack, model, **options)), *batch)
    assert "lapack" not in text, name
    assert "bf16" in text or spec.access in ("labels", "scores"), name


@pytest.mark.slow
def test_every_network_lowers_for_cuda_with_bfloat16(accelerator, empty_caches):
  def compute_gradients(model, clouds):
    def sum_logits(points):
      return (model.search(points) + model.exact(points, None)).sum()

    return jax.vmap(jax.grad(sum_logits))(clouds)

  for name in registry.CLASSIFIERS:
    config = presets.find_preset(name)[1].config
    build = functools.partial(registry.build_network, name, config)
    model = jax.eval_shape(lambda build=build: pcjax.as_classifier(build()))
    text = lower_for_cuda(compute_gradients, model, toys.make_clouds(2, 0, 1024))
    assert "bf16" in text, name
