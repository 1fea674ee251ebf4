"""Tiny models of the `transformers` library, with random weights."""

import pytest

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))

from tests.interop.accelerated import any_size_pays, compare  # noqa: E402, F401

pytestmark = pytest.mark.usefixtures("any_size_pays")
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}


def bert():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))


def batch(size, length):
    ids, mask = torch.randint(1, 50, (size, length)), torch.ones(size, length, dtype=torch.long)
    mask[0, 3:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def test_the_trainer_on_padded_batches_with_dropout(tmp_path):
    def script(model):
        data = [batch(4, length) | {"labels": torch.arange(4) % 2} for length in (5, 9, 7)]
        options = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.1}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **options)
        transformers.Trainer(model, arguments, lambda rows: rows[0], data).train()
        return model.state_dict()

    compare(bert, script, 0.9)


def test_generation_with_a_cache():
    def make():
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_key_value_heads=2)).eval()

    def script(model):
        options = {"max_new_tokens": 5, "do_sample": True, "output_logits": True, "return_dict_in_generate": True}
        result = model.generate(torch.randint(3, 50, (2, 4)), **options)
        return result.sequences, result.logits

    compare(make, script, 0.9, 1e-5)  # its norms work in float32


def test_an_adapter_that_is_merged_later():
    def make():
        config = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
        return peft.get_peft_model(bert(), config).eval()

    def script(model):
        inputs, results = batch(3, 6), []
        for change in (model.train, model.eval, model.merge_adapter, model.unmerge_adapter):
            change()
            results.append(model(**inputs).logits)
        return results, torch.autograd.grad(results[-1].sum(), [x for x in model.parameters() if x.requires_grad])

    compare(make, script, 0.9)
