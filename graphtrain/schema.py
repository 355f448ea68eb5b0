"""Every config key with its type, range and default. The main defaults are in conf/config.yaml."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    WrapValidator,
    model_validator,
)

from graphtrain.errors import InputError, suggest


def _as_text(value: object) -> object:
    # YAML reads a class or a column called 1 as a number.
    return str(value) if type(value) in (int, float) else value


def _as_list(value: object) -> object:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _one_complaint(value: object, validate: Any) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"batch_size={value} is not valid: it should be a whole number from 1 up, or auto.") from None


Text = Annotated[str, BeforeValidator(_as_text)]
Names = Annotated[list[Text], BeforeValidator(_as_list)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(gt=0, lt=1)]
Metric = Literal["loss", "accuracy", "balanced_accuracy", "f1_macro", "auroc", "average_precision"]
Format = Literal["tu", "tables", "smiles", "sdf", "ogb", "jsonl", "graph_files", "matrices", "packed"]
METRICS: tuple[str, ...] = get_args(Metric)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


AnySection = TypeVar("AnySection", bound=Section)


class ColumnRoles(Section):
    """Columns whose role is otherwise told from their name."""

    # Whether it is an error for a named column to be absent.
    binding: ClassVar[bool] = True

    graph: Text | None = None
    node: Text | None = None
    source: Text | None = None
    target: Text | None = None
    weight: Text | None = None
    smiles: Text | None = None


class RememberedRoles(ColumnRoles):
    """The roles that columns had in training, which new data may or may not share."""

    binding: ClassVar[bool] = False


class ReadOptions(Section):
    """What decides the content of a store."""

    format: Format | None = None
    directed: bool | None = None
    categorical: Names = []
    ignore: Names = []
    columns: ColumnRoles = ColumnRoles()
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    label_file: Text | None = None
    correlation: bool | None = None
    threshold: NonNegativeFloat | None = None
    top_k: PositiveInt | None = None
    # conf/config.yaml names these. A config that was saved without them reads types like any other column.
    node_type: Text | None = None
    edge_type: Text | None = None


class DatasetSpec(ReadOptions):
    name: Text | None = None
    url: str | None = None
    path: Text | None = None
    test_path: Text | None = None
    pyg_class: str | None = None
    args: dict[str, Any] = {}
    label: Names = []
    id: Text | None = None
    positive: Text | None = None
    graph_features: Names = []
    on_invalid: Literal["error", "skip"] = "error"
    text: Text | None = None
    image: Text | None = None

    def read_options(self) -> ReadOptions:
        return ReadOptions(**{key: getattr(self, key) for key in ReadOptions.model_fields})


class FeatureSpec(Section):
    continuous: bool = True


class ModelSpec(Section):
    layer: str = "gcn"
    network: str | None = None
    args: dict[str, Any] = {}
    hidden: PositiveInt = 64
    layers: PositiveInt = 2
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    norm: Literal["none", "batch", "layer", "graph"] = "none"
    residual: bool = False
    jumping_knowledge: bool = False
    virtual_node: bool = False
    feed_forward: bool = False
    head_layers: PositiveInt = 1
    random_walk_steps: NonNegativeInt = 0
    heads: PositiveInt = 4
    num_bases: PositiveInt | None = None

    @property
    def name(self) -> str:
        return self.network or self.layer

    @property
    def runs_user_code(self) -> bool:
        return self.network is not None or "." in self.layer

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.layer in ("gat", "gps") and self.hidden % self.heads:
            nearest = max(1, round(self.hidden / self.heads)) * self.heads
            raise ValueError(
                f"model.hidden={self.hidden} must be a multiple of model.heads={self.heads}. "
                f"The nearest is model.hidden={nearest}."
            )
        return self


class PoolSpec(Section):
    name: Literal["mean", "add", "max", "attention", "set2set", "mean_add_max"] = "mean"


class LinkSpec(Section):
    hidden_share: Share = 0.1
    negatives: PositiveInt = 1
    pair_features: bool = True
    top_k: PositiveInt = 10


class SideSpec(Section):
    encoder: Text | None = None
    finetune: bool = False

    @model_validator(mode="after")
    def _has_something_to_tune(self) -> Self:
        if self.finetune and self.encoder is None:
            raise ValueError(
                "text.finetune and image.finetune need a pretrained model in text.encoder or image.encoder."
            )
        return self


class TextSpec(SideSpec):
    max_tokens: Annotated[int, Field(ge=3)] = 128


class ImageSpec(SideSpec):
    size: Annotated[int, Field(ge=16)] | None = None


class SplitSpec(Section):
    method: Literal["auto", "holdout", "kfold", "group", "scaffold", "column", "file"] = "auto"
    seed: Seed = 0
    val: Share = 0.1
    test: Share = 0.1
    num_folds: Annotated[int, Field(ge=2)] = 10
    fold: NonNegativeInt | None = None
    column: Text | None = None
    path: Text | None = None

    @model_validator(mode="after")
    def _keys_fit_method(self) -> Self:
        if self.val + self.test >= 1:
            raise ValueError("split.val and split.test must add up to less than 1.")
        if self.method in ("group", "column") and self.column is None:
            raise ValueError(f"split={self.method} needs split.column=NAME.")
        if self.column is not None and self.method not in ("group", "column", "kfold"):
            raise ValueError("split.column needs split=group, split=column or split=kfold.")
        if (self.method == "file") != (self.path is not None):
            raise ValueError("split=file and split.path=FILE go together: give both.")
        return self


class EvalSpec(Section):
    mode: Literal["auto", "full", "accumulate"] = "auto"
    batch_size: PositiveInt | None = None


class TrainSpec(Section):
    """How one network is fitted."""

    batch_size: Annotated[PositiveInt | Literal["auto"], WrapValidator(_one_complaint)]
    batch_nodes: PositiveInt | None = None
    batch_edges: PositiveInt | None = None
    epochs: PositiveInt
    patience: PositiveInt | None
    lr: PositiveFloat
    seed: Seed
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    weight_decay: NonNegativeFloat = 0.0
    finetune_lr: PositiveFloat = 3e-5
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    schedule: Literal["constant", "cosine", "plateau"] = "constant"
    warmup_epochs: NonNegativeInt = 0
    grad_clip: PositiveFloat | None = None
    grad_accumulation: PositiveInt = 1
    precision: Annotated[Literal["32", "bf16-mixed", "16-mixed"], BeforeValidator(_as_text)] = "32"
    monitor: Annotated[Metric, BeforeValidator(lambda name: str(name).removeprefix("val_"))] = "loss"
    num_workers: NonNegativeInt = 0
    pin_memory: bool | None = None
    eval: EvalSpec = EvalSpec()


class Config(TrainSpec):
    dataset: DatasetSpec = DatasetSpec()
    features: FeatureSpec = FeatureSpec()
    model: ModelSpec = ModelSpec()
    pool: PoolSpec = PoolSpec()
    split: SplitSpec = SplitSpec()
    link: LinkSpec = LinkSpec()
    text: TextSpec = TextSpec()
    image: ImageSpec = ImageSpec()
    task: Literal["auto", "binary", "multiclass", "multilabel", "link"] = "auto"
    class_weights: Literal["none", "balanced"] = "none"
    threshold: Literal["none", "f1", "balanced_accuracy"] = "none"
    repeats: PositiveInt = 1
    engine: Literal["auto", "reference", "fast"] = "auto"
    device: str = "auto"
    num_devices: PositiveInt = 1
    jobs: PositiveInt = 1
    threads: PositiveInt | None = None
    logger: Literal["none", "tensorboard", "mlflow", "wandb"] = "none"
    out: Text | None = None

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        for side in ("text", "image"):
            if getattr(self, side).encoder and not getattr(self.dataset, side):
                raise ValueError(f"{side}.encoder needs dataset.{side}=COLUMN.")
        if self.model.network and (self.task == "link" or self.dataset.text or self.dataset.image):
            raise ValueError(
                "task=link, dataset.text and dataset.image need the built-in backbone, not model.network. "
                "A layer of your own works, as model.layer."
            )
        if self.task == "link" and self.model.layer == "hetero":
            raise ValueError("task=link does not work with model=hetero. Other models, such as rgcn, read types too.")
        if self.task == "link" and self.class_weights != "none":
            raise ValueError("task=link takes no class_weights: link.negatives sets the balance of its pairs.")
        return self

    def training(self) -> TrainSpec:
        return TrainSpec(**{key: getattr(self, key) for key in TrainSpec.model_fields})


class Interval(Section):
    """Whole numbers if both ends are whole."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low > self.high or (self.log and self.low <= 0):
            raise ValueError(f"The range from {self.low} to {self.high} is empty, or is logarithmic and not above 0.")
        return self


class SearchSpec(Section):
    trials: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    refit: bool = False
    space: dict[str, Interval | Annotated[list[Any], Field(min_length=1)]] = {}


def keys(section: type[Section] = Config, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its pydantic field."""
    found: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            found |= keys(field.annotation, f"{prefix}{name}.")
        else:
            found[prefix + name] = field
    return found


def check(values: dict[str, Any]) -> Config:
    return checked(Config, values)


def checked(section: type[AnySection], values: dict[str, Any]) -> AnySection:
    """The typed values, or an error that explains each wrong key."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from None


def _explain(problem: Any) -> str:
    key, value = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
            key += f".{name}"
        return f"Unknown key '{key}'. {_nearest_key(key)}"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{key}={value} is not valid. {suggest(value, choices)}"
    if problem["type"] == "missing":
        return f"The config has no '{key}'. Put 'config' first in the defaults list of your file."
    return f"{key}={value} is not valid: {problem['msg'].replace('Input', 'it')}."


def _nearest_key(key: str) -> str:
    same_name = [known for known in keys() if known.split(".")[-1] == key.split(".")[-1]]
    advice = suggest(key, same_name or keys()).partition("Choices:")[0]
    if same_name and not advice:
        advice = f"Did you mean '{same_name[0]}'? "
    return advice + "`graphtrain train --cfg job` lists every key."
