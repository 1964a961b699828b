"""The adaptors for Trainer and Accelerate, where one process shows all there is to see."""

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator

import dataset_client as dc
from dataset_client.torch import IterableDataset
from dataset_client.torch.accelerate import Loader
from dataset_client.torch.transformers import Trainer
from tests.docs import pages
from tests.docs.reader import as_a_reader  # noqa: F401
from tests.interop.trainers.models import Line, filtered, rows, trainer

pytestmark = pytest.mark.usefixtures("as_a_reader")


def test_the_page_continues_after_a_crash():
    train, resumed = filtered(40), Line()
    with pytest.raises(InterruptedError):
        pages.run("docs/hugging-face.md", "Trainer", model=Line(crash_at=11), train=train, test=rows(9))
    page = pages.run("docs/hugging-face.md", "Trainer", model=resumed, train=train, test=rows(9))
    assert resumed.seen == [batch["ids"].tolist() for batch in train.shuffle(seed=0).batch(4).iterate(epoch=1)][2:4]
    np.testing.assert_allclose(page.predictions, resumed.weight.item() * np.arange(1, 10) / 32, rtol=1e-6)


def test_it_learns_and_evaluates_as_the_plain_trainer_does_on_a_list():
    listed = [{"ids": id, "labels": float(np.sin(id))} for id in range(1, 15)]
    found = []
    for data, kind in [(listed, transformers.Trainer), (listed, Trainer), (rows(14), Trainer)]:
        model = Line()
        made = trainer("run", model, data, kind, gradient_accumulation_steps=3, train_sampling_strategy="sequential")
        made.train()
        found.append((model.seen, model.weight.item(), made.predict(data).predictions.tolist()))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_a_checkpoint_at_sigterm_holds_only_the_finished_steps(event):
    def preempt(self, args, state, control, **_):
        made.callback_handler.callbacks[1].jit_manager.is_checkpoint_requested = state.global_step == 2

    arguments = {"num_train_epochs": 1, "gradient_accumulation_steps": 2}
    made = trainer("run", Line(), rows(32), enable_jit_checkpoint=True, **arguments)
    jit = next(each for each in made.callback_handler.callbacks if hasattr(each, "jit_manager"))
    made.callback_handler.callbacks.remove(jit)
    made.callback_handler.callbacks[:0] = [type("Preempt", (transformers.TrainerCallback,), {event: preempt})(), jit]
    with made.train_dataset:
        made.train()
    trainer("run", resumed := Line(), rows(32), **arguments).train(True)
    assert resumed.seen == np.arange(17, 33).reshape(4, 4).tolist()


def test_it_combines_with_the_trainer_that_generates():
    class Both(Trainer, transformers.Seq2SeqTrainer):
        pass

    config = transformers.T5Config(
        vocab_size=16, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0
    )
    model, tokens = transformers.T5ForConditionalGeneration(config).eval(), np.arange(30).reshape(10, 3) % 14 + 2
    arguments = transformers.Seq2SeqTrainingArguments("run", predict_with_generate=True, use_cpu=True)
    output = Both(model, arguments).predict(dc.from_numpy({"input_ids": tokens, "labels": tokens}), max_length=3)
    assert output.label_ids[:, :3].tolist() == tokens.tolist()
    assert output.predictions[:, :3].tolist() == model.generate(torch.tensor(tokens), max_length=3).tolist()


def test_a_checkpoint_without_a_position_is_refused_unless_it_is_not_wanted():
    listed = [{"ids": 1, "labels": 0.0}] * 8
    trainer("run", Line(), listed, save_strategy="steps", max_steps=1).train()
    with pytest.raises(dc.CheckpointError, match=r"checkpoint-1 has no dataset_position\.json.*ignore_data_skip"):
        trainer("run", Line(), rows(8), max_steps=2).train(True)
    trainer("run", model := Line(), rows(8), max_steps=2, ignore_data_skip=True).train(True)
    assert model.seen == [[1, 2, 3, 4]]


def test_what_trainer_cannot_do_right_is_refused():
    with pytest.raises(ValueError, match="auto_find_batch_size"):
        trainer("run", Line(), rows(8), auto_find_batch_size=True).train()
    with IterableDataset(rows(8)) as dataset, pytest.raises(dc.ConflictError, match="single rows"):
        trainer("run", Line(), dataset).train()
    with IterableDataset(rows(8).batch(4)) as dataset, pytest.raises(dc.ConflictError, match="would move its position"):
        trainer("run", Line(), dataset, evaluate=dataset, eval_strategy="epoch").train()
    with pytest.raises(dc.SchemaError, match="one entry for each row"):
        trainer("run", Line()).predict(rows(8).batch(4).map(lambda batch: {"ids": batch["ids"], "sum": np.ones(1)}))


def test_a_loop_that_breaks_keeps_the_batch_that_was_read_ahead():
    accelerator, pipeline = Accelerator(cpu=True), dc.range(12).batch(4)
    with Loader(accelerator, pipeline) as loader, Loader(accelerator, pipeline) as resumed:
        next(iter(loader))
        assert not accelerator.gradient_state.in_dataloader
        resumed.load_state_dict(loader.state_dict())
        found = [(batch["id"][0].item(), accelerator.gradient_state.end_of_dataloader) for batch in resumed]
        assert found == [(4, False), (8, True)]
        assert (loader.epoch, resumed.epoch, len(loader)) == (0, 1, 3)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_loop_goes_on_after_the_batches_that_it_skips(prefetch):
    pipeline, accelerator = dc.range(10).batch(1), Accelerator(cpu=True)
    for batches in (IterableDataset(pipeline, prefetch=prefetch), Loader(accelerator, pipeline, prefetch=prefetch)):
        with batches:
            found, skips = [], {1: [1, 2], 6: [0], 7: [5]}
            batches.skip(1)
            for batch in batches:
                found.append(batch["id"].item())
                for count in skips.get(found[-1], ()):
                    batches.skip(count)
            assert found == [1, 5, 6, 7] and batches.state_dict()["epoch"] == 1
            assert len(list(batches)) == 10


def test_trainer_resumes_past_bad_steps_and_after_a_change():
    class Skipping(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, train_dataloader, **_):
            train_dataloader.skip(skipped)

    trainer("run", Line(), rows(16), max_steps=1, save_strategy="steps").train()
    for skipped, expected in [(2, [[13, 14, 15, 16], [1, 2, 3, 4]]), (3, [[1, 2, 3, 4], [5, 6, 7, 8]])]:  # noqa: B007
        trainer("run", model := Line(), rows(16), max_steps=3, given={"callbacks": [Skipping]}).train(True)
        assert model.seen == expected
    with pytest.raises(dc.CheckpointError, match="changed="):
        trainer("run", Line(), filtered(16), max_steps=2).train(True)
    trainer("run", model := Line(), filtered(16), max_steps=2, given={"changed": "restart"}).train(True)
    assert model.seen == [[1, 2, 3, 5]]
