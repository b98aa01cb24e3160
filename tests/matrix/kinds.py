"""Each kind of data: its untidy rows, its model, and its examples as a reference without arrowfeed gives them."""

import hashlib
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import torch
import transformers
from datasets import Dataset

from arrowfeed.rows.trees import plain_rows
from tests.images import model_of, picture, processor_of
from tests.matrix.data import MAX_LENGTH, NOTE
from tests.support import small_tokenizer, tiny_llama
from tests.training.eagle3.chats import specforges
from tests.training.mlm.tiny import SIZES, original

QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "max_steps": 1}
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content + '<|im_end|>\\n' }}{% endgeneration %}"
    "{% else %}{{ message.content + '<|im_end|>\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def turn(role, content):
    return {"role": role, "content": content}


def sharegpt(speaker, value):
    return {"from": speaker, "value": value}


def constant_reward(completions, **_):
    return [0.0] * len(completions)


def digest(tensor):
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()


def _documents(row, *columns):
    """Return the examples of a row, which is several if it is packed."""
    edges = pairwise(accumulate(row.get("seq_lengths") or [len(row[columns[0]])], initial=0))
    return [[torch.as_tensor(row[name][start:stop]).long().tolist() for name in columns] for start, stop in edges]


@dataclass(frozen=True, eq=False)
class Kind:
    """This base is fine-tuning on chats. The other kinds say where they differ from it."""

    name: str
    """As in a command, and in `prepare_dataset`."""
    prefix: str
    """What the names of its trainer and its config start with."""
    settings: dict = field(default_factory=dict)

    model = "llama"
    is_trls = True
    generates = False
    has_prepare_method = True
    checks_a_sample = True
    reads_chats = True
    reports_unused = True
    own_settings = ()
    """Those that TRL's config does not have."""
    table_settings = (("dataset_columns", {"prompt": "question", "completion": "answer"}), ("as_chat", True))
    cause_and_fix = (
        "column 'conversations': a message has a content part of type 'hologram', which is not known. "
        "Write it as a text part, or remove it."
    )

    @property
    def packs(self):
        return self.settings.get("packing", False)

    @property
    def keeps_order(self):
        return not self.packs

    def save_model(self, folder):
        tokenizer = small_tokenizer()
        tokenizer.chat_template = TEMPLATE
        tiny_llama(tokenizer, num_hidden_layers=1).save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    def processing_class(self, model):
        return transformers.AutoTokenizer.from_pretrained(model)

    def arguments(self, model):
        """Return what its trainer needs besides a config and data."""
        return {"model": model}

    def flags(self, model):
        """Return the same for its command."""
        return {"model_name_or_path": model}

    def chat_row(self, exchange, folder):
        turns = [sharegpt("human", exchange.question), sharegpt("gpt", exchange.answer + exchange.ending)]
        return {"conversations": turns, "note": NOTE}

    def table_row(self, exchange, folder):
        return {"question": exchange.question, "answer": exchange.answer}

    def spoiled(self, row):
        question = sharegpt("human", [{"type": "hologram", "data": "?"}])
        return row | {"conversations": [question, *row["conversations"][1:]]}

    def clean_row(self, exchange, folder):
        """Return the row in the plain shape that the reference reads."""
        return {"messages": [turn("user", exchange.question), turn("assistant", exchange.answer)]}

    def examples(self, row, collator):
        return _documents(row, "input_ids", "labels")

    def reference(self, rows, model, trainer):
        """Return the examples of clean rows. `trainer` builds stock TRL's on them."""
        stock = trainer(packing=False) if self.packs else trainer()
        return [example for row in stock.train_dataset for example in self.examples(row, stock.data_collator)]


class Trees(Kind):
    own_settings = (("tree_rows", True),)

    def examples(self, row, collator):
        if "tree_ids" not in row:
            return super().examples(row, collator)
        return [[own["input_ids"].tolist(), own["labels"].tolist()] for own in plain_rows(row)]


class Images(Kind):
    model = "smolvlm"
    table_settings = (*Kind.table_settings, ("completion_only_loss", False))

    def save_model(self, folder):
        processor = processor_of("smolvlm")
        model_of("smolvlm", processor).save_pretrained(folder)
        processor.save_pretrained(folder)

    def processing_class(self, model):
        return transformers.AutoProcessor.from_pretrained(model)

    def _images(self, exchange, folder):
        file = folder / f"{exchange.number % 4}.png"
        if not file.exists():
            picture(exchange.number % 4, size=(48, 12)).save(file)
        return {"images": [str(file)]}

    def chat_row(self, exchange, folder):
        return super().chat_row(replace(exchange, ending=""), folder) | self._images(exchange, folder)

    def table_row(self, exchange, folder):
        return super().table_row(exchange, folder) | self._images(exchange, folder)

    def clean_row(self, exchange, folder):
        return super().clean_row(exchange, folder) | self._images(exchange, folder)

    def examples(self, row, collator):
        batch = collator([row])
        return [[batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), digest(batch["pixel_values"])]]


class Pairs(Kind):
    table_settings = (
        ("dataset_columns", {"prompt": "question", "chosen": "answer", "rejected": "worse"}),
        ("as_chat", True),
    )

    def chat_row(self, exchange, folder):
        question, chosen = super().chat_row(exchange, folder)["conversations"]
        return {
            "conversations": [question],
            "chosen": chosen,
            "rejected": sharegpt("gpt", exchange.worse),
            "note": NOTE,
        }

    def table_row(self, exchange, folder):
        return super().table_row(exchange, folder) | {"worse": exchange.worse}

    def clean_row(self, exchange, folder):
        question, chosen = super().clean_row(exchange, folder)["messages"]
        return {"prompt": [question], "chosen": [chosen], "rejected": [turn("assistant", exchange.worse)]}

    def examples(self, row, collator):
        return [[row.get("prompt_ids"), row["chosen_ids"], row["rejected_ids"]]]


class Labelled(Kind):
    def chat_row(self, exchange, folder):
        return super().chat_row(exchange, folder) | {"label": str(exchange.number % 2 == 0).lower()}

    def table_row(self, exchange, folder):
        return super().table_row(exchange, folder) | {"label": exchange.number % 2 == 0}

    def clean_row(self, exchange, folder):
        question, answer = super().clean_row(exchange, folder)["messages"]
        return {"prompt": [question], "completion": [answer], "label": exchange.number % 2 == 0}

    def examples(self, row, collator):
        return [[row["prompt_ids"], row["completion_ids"], row["label"]]]


class Prompts(Kind):
    """TRL tokenizes a prompt only when it generates, so the example is the prompt and what the rewards get."""

    generates = True
    has_prepare_method = reports_unused = False
    table_settings = (("dataset_columns", {"prompt": "question"}), ("as_chat", True))

    def arguments(self, model):
        return {"model": model, "reward_funcs": constant_reward}

    def flags(self, model):
        return super().flags(model) | {"reward_funcs": [f"{__name__}.constant_reward"]}

    def clean_row(self, exchange, folder):
        return {"prompt": [turn("user", exchange.question)], "answer": exchange.answer}

    def examples(self, row, collator):
        return [[row["prompt"], row["answer"]]]


class Distillation(Prompts):
    def arguments(self, model):
        return {"model": model, "teacher_model": model}

    def flags(self, model):
        return {"model_name_or_path": model, "teacher_model_name_or_path": model}


class Draft(Kind):
    model = "target"
    is_trls = False

    def save_model(self, folder):
        tokenizer = small_tokenizer()
        tiny_llama(tokenizer, num_hidden_layers=7).save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    def examples(self, row, collator):
        return _documents(row, "input_ids", "loss_mask")

    def reference(self, rows, model, trainer):
        chats = Dataset.from_list([{"conversations": row["messages"]} for row in rows])
        built = specforges(chats, self.processing_class(model), "qwen", max_length=MAX_LENGTH, minimum_valid_tokens=1)
        return [[row["input_ids"][0].tolist(), row["loss_mask"][0].tolist()] for row in built]


class Masked(Kind):
    model = "bert"
    is_trls = has_prepare_method = checks_a_sample = reads_chats = reports_unused = keeps_order = False
    table_settings = (("dataset_text_field", "body"),)
    cause_and_fix = "column 'text': the value is a list, not a string. Write it as a string."

    def save_model(self, folder):
        tokenizer = small_tokenizer()
        tokenizer.add_special_tokens({"mask_token": "<mask>", "pad_token": "<pad>"})
        config = transformers.BertConfig(vocab_size=len(tokenizer), **SIZES | {"num_hidden_layers": 1})
        transformers.BertForMaskedLM(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    def chat_row(self, exchange, folder):
        return {"text": f"  {exchange.text}\n", "note": NOTE}

    def table_row(self, exchange, folder):
        return {"body": exchange.text}

    def spoiled(self, row):
        return row | {"text": ["no", "string"]}

    def clean_row(self, exchange, folder):
        return {"text": exchange.text}

    def examples(self, row, collator):
        return [original(row)]

    def reference(self, rows, model, trainer):
        tokenizer = self.processing_class(model)
        return tokenizer([row["text"] for row in rows], truncation=True, max_length=MAX_LENGTH)["input_ids"]


_CUT = {"max_length": MAX_LENGTH}
KINDS = {
    "sft": Kind("sft", "SFT", _CUT | {"assistant_only_loss": True}),
    "packed": Kind("sft", "SFT", _CUT | {"assistant_only_loss": True, "packing": True}),
    "trees": Trees("sft", "SFT", _CUT | {"assistant_only_loss": True, "packing": True}),
    "images": Images("sft", "SFT", _CUT | {"pad_to_multiple_of": None}),
    "dpo": Pairs("dpo", "DPO", _CUT),
    "kto": Labelled("kto", "KTO", _CUT),
    "reward": Pairs("reward", "Reward", _CUT),
    "grpo": Prompts("grpo", "GRPO"),
    "rloo": Prompts("rloo", "RLOO"),
    "distill": Distillation("distill", "Distillation"),
    "draft": Draft("draft", "Draft", _CUT | {"packing": True, "chat_template": "qwen", "draft_vocab_size": 64}),
    "mlm": Masked("mlm", "MLM", _CUT),
}
