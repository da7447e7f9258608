"""The names that mean something to the reader, as formats/trace/conventions.h declares them."""


class TensorNames:
    INPUT = "input"
    OUTPUT = "output"
    OWN_GRAD_INPUT = "own_grad_input"
    GRAD_NORM = "grad_norm"
    TOKENS = "tokens"
    LABELS = "labels"
    POSITIONS = "positions"
    LOSS_MASK = "loss_mask"
    ATTENTION_MASK = "attention_mask"
    TOKEN_LOSSES = "token_losses"
    SAMPLE_LOSSES = "sample_losses"
    FIRST_MOMENT = "exp_avg"
    SECOND_MOMENT = "exp_avg_sq"
    MOMENTUM_BUFFER = "momentum_buffer"
    MASTER = "master"
    CU_SEQLENS = "cu_seqlens"
    CU_SEQLENS_PADDED = "cu_seqlens_padded"
    CHOICES = "choices"
    MARGIN = "margin"
    OWN_CHOICES = "own_choices"
    EVALUATION = "eval."
    BOOLEANS_SUFFIX = ".booleans"


class MetricNames:
    LOSS = "loss"
    GRAD_NORM = "grad_norm"
    COUNTED_TOKENS = "counted_tokens"
    LIVE_BYTES = "live_bytes"
    PEAK_BYTES = "peak_bytes"
    HOST_BYTES = "host_bytes"
    LR = "lr"
    LOSS_SCALE = "loss_scale"
    MAX_GRAD_NORM = "max_grad_norm"
    RANDOM_STATE = "random_state"
    SKIPPED = "skipped"
    GIVEN_NAN = "given_nan"
    GIVEN_MASK = "given_mask"


class ScopeKeys:
    SOURCE = "source"
    BETA1 = "beta1"
    BETA2 = "beta2"
    EPSILON = "epsilon"
    UPDATE_NUMBER = "update_number"
    OPTIMIZER, NO_OPTIMIZER = "optimizer", "none"
    TIED = "tied"


class ConfigKeys:
    FIRST_STEP = "first_step"


class LayoutKeys:
    SAMPLE_ORDER, LOCAL = "sample_order", "local"
    PLACEMENTS, ASSUMED = "placements", "assumed"
    GRADIENT_SCALE, OPEN = "gradient_scale", "open"
    NUDGE = "nudge"
    NO_DROPOUT = "no_dropout"
    WEIGHTS_LIKE = "weights_like"
    ROUTE_LIKE = "route_like"
    DROPOUT = "dropout"


EXPERT_SOURCES_GROUP = "expert_sources"
SCRIPT_SITE = b"script"
INDEX_RANGE_RULE = "index-range"
DEVICE_FAULT_RULE = "device-fault"
DATA_LOADING_SCOPE = b"data loading"
