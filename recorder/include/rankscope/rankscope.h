/* The C ABI of librankscope. docs/recording.md is the guide; this file is the reference.
 *
 * - Zero a struct, then set `struct_size` to its sizeof. Structs grow only at the end, and fields
 *   that a caller's version lacks read as zero. An array's stride is its first element's size.
 * - Enumerations are passed as int32_t, have the values of trace.proto, and may gain members.
 * - Strings are UTF-8 and NUL-terminated. NULL means empty. No pointer outlives a call.
 * - Every function accepts a NULL recorder and then does nothing. A NULL `where` is outside any
 *   step.
 * - Every function may be called from any thread, but none during or after rankscope_close, and
 *   none from a signal handler.
 * - Recording calls take no lock, allocate nothing and make no system call, except for a thread's
 *   first, which maps its ring, and while they wait for room (RANKSCOPE_WHEN_FULL_*). What they
 *   cannot record they count as lost; they never fail the job.
 */
#ifndef RANKSCOPE_RANKSCOPE_H
#define RANKSCOPE_RANKSCOPE_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RANKSCOPE_API __attribute__((visibility("default")))

/* Rises when functions or fields are added. Nothing is ever removed or changed. */
#define RANKSCOPE_ABI_VERSION 2

typedef struct RankscopeRecorder RankscopeRecorder;

/* Names a scope, collective, tensor or launch in one process. 0 means none, or not recorded. */
typedef uint64_t RankscopeId;

/* ---- Enumerations ---- */

enum {
  RANKSCOPE_OK = 0,
  RANKSCOPE_ERROR_ARGUMENT = 1,
  RANKSCOPE_ERROR_IO = 2,
  /* The folder holds a trace of another run. */
  RANKSCOPE_ERROR_EXISTS = 3,
  RANKSCOPE_ERROR_INTERNAL = 4
};

enum {
  RANKSCOPE_LEVEL_DEFAULT = 0, /* fingerprint */
  RANKSCOPE_LEVEL_EVENTS = 1,
  RANKSCOPE_LEVEL_FINGERPRINT = 2,
  RANKSCOPE_LEVEL_FULL = 3
};

enum {
  RANKSCOPE_WHEN_FULL_DEFAULT = 0, /* wait at the full level and for captures, else drop */
  RANKSCOPE_WHEN_FULL_DROP = 1,
  /* Waits for the disk while it makes progress, then drops. */
  RANKSCOPE_WHEN_FULL_WAIT = 2
};

enum {
  /* Records fatal signals, then passes them on to the handlers that were there before. */
  RANKSCOPE_OPEN_CATCH_SIGNALS = 1,
  /* If the process exits before rankscope_close, closes the trace with the exit code. The job's
   * other threads must have stopped recording by then. */
  RANKSCOPE_OPEN_CLOSE_AT_EXIT = 2,
  /* Fingerprints CUDA tensors on their own streams, and delivers the results itself. */
  RANKSCOPE_OPEN_READ_DEVICES = 4,
  /* Records the process's kernels, copies, waits and NVTX ranges through CUPTI, or says that it
   * cannot. Beginning and ending a scope or a collective then takes a lock. */
  RANKSCOPE_OPEN_TRACE_KERNELS = 8,
  /* Shares the fingerprints of large host tensors among the process's OpenMP threads. The results
   * do not depend on their number. Those calls may lock, as any parallel region does. */
  RANKSCOPE_OPEN_USE_OPENMP = 16
};

enum {
  RANKSCOPE_SECTION_CONFIG = 0,
  RANKSCOPE_SECTION_LAYOUT = 1,
  RANKSCOPE_SECTION_COORDINATES = 2,
  RANKSCOPE_SECTION_LIBRARIES = 3,
  RANKSCOPE_SECTION_HARDWARE = 4
};

enum { RANKSCOPE_VALUE_INTEGER = 0, RANKSCOPE_VALUE_REAL = 1, RANKSCOPE_VALUE_TEXT = 2 };

enum {
  RANKSCOPE_PHASE_NONE = 0,
  RANKSCOPE_PHASE_DATA = 1,
  RANKSCOPE_PHASE_FORWARD = 2,
  RANKSCOPE_PHASE_BACKWARD = 3,
  RANKSCOPE_PHASE_OPTIMIZER = 4
};

enum {
  RANKSCOPE_SCOPE_REGION = 0,
  RANKSCOPE_SCOPE_STEP = 1,
  RANKSCOPE_SCOPE_MICROBATCH = 2,
  RANKSCOPE_SCOPE_OPERATION = 3
};

/* How an operation treats rounding errors, which decides its tolerance in a diff. Left unstated, it
 * is guessed from the operation's name and site. */
enum {
  RANKSCOPE_CLASS_UNSTATED = 0,
  RANKSCOPE_CLASS_OTHER = 1,
  RANKSCOPE_CLASS_ATTENTION = 2,
  RANKSCOPE_CLASS_SOFTMAX = 3, /* Also a cross-entropy loss or a router. */
  RANKSCOPE_CLASS_RELU = 4,
  RANKSCOPE_CLASS_SMOOTH_RELU = 5, /* GELU, SiLU, Mish. */
  RANKSCOPE_CLASS_GATE = 6,        /* A maximum, a clamp or a threshold. */
  RANKSCOPE_CLASS_DROPOUT = 7,
  RANKSCOPE_CLASS_KEY_PROJECTION = 8 /* A linear layer that may make attention's keys. */
};

enum {
  RANKSCOPE_RECORDED_BY_UNSTATED = 0,
  RANKSCOPE_RECORDED_BY_PROGRAM = 1,
  RANKSCOPE_RECORDED_BY_HOOKS = 2 /* They do not see the code between a framework's modules. */
};

enum {
  RANKSCOPE_OUTCOME_DONE = 0,
  RANKSCOPE_OUTCOME_ENQUEUED = 1,
  RANKSCOPE_OUTCOME_FAILED = 2,
  RANKSCOPE_OUTCOME_TIMED_OUT = 3
};

enum { RANKSCOPE_DEVICE_CPU = 0, RANKSCOPE_DEVICE_CUDA = 1 };

enum {
  RANKSCOPE_DTYPE_UNKNOWN = 0,
  RANKSCOPE_DTYPE_F32 = 1,
  RANKSCOPE_DTYPE_BF16 = 2,
  RANKSCOPE_DTYPE_F16 = 3,
  RANKSCOPE_DTYPE_F64 = 4,
  RANKSCOPE_DTYPE_I8 = 5,
  RANKSCOPE_DTYPE_U8 = 6,
  RANKSCOPE_DTYPE_I16 = 7,
  RANKSCOPE_DTYPE_U16 = 8,
  RANKSCOPE_DTYPE_I32 = 9,
  RANKSCOPE_DTYPE_U32 = 10,
  RANKSCOPE_DTYPE_I64 = 11,
  RANKSCOPE_DTYPE_BOOL = 12,
  RANKSCOPE_DTYPE_F8_E4M3 = 13,
  RANKSCOPE_DTYPE_F8_E5M2 = 14
};

enum {
  RANKSCOPE_ROLE_ACTIVATION = 0,
  RANKSCOPE_ROLE_ACTIVATION_GRADIENT = 1,
  RANKSCOPE_ROLE_PARAMETER = 2,
  RANKSCOPE_ROLE_PARAMETER_GRADIENT = 3,
  RANKSCOPE_ROLE_UPDATE = 4,
  RANKSCOPE_ROLE_OPTIMIZER_STATE = 5,
  RANKSCOPE_ROLE_DATA = 6,
  RANKSCOPE_ROLE_CHOICE = 7,
  RANKSCOPE_ROLE_LOCAL = 8,
  RANKSCOPE_ROLE_BUFFER = 9
};

enum {
  RANKSCOPE_REDUCTION_NONE = 0,
  RANKSCOPE_REDUCTION_BEFORE = 1,
  RANKSCOPE_REDUCTION_AFTER = 2
};

enum {
  RANKSCOPE_AXIS_COLUMN = 0,
  RANKSCOPE_AXIS_ROW = 1,
  RANKSCOPE_AXIS_SAMPLE = 2,
  RANKSCOPE_AXIS_POSITION = 3,
  RANKSCOPE_AXIS_TOKEN = 4,
  RANKSCOPE_AXIS_UNKEYED = 5
};

enum {
  /* Adds one number a row to the fingerprint. Implied by an unkeyed axis. */
  RANKSCOPE_TENSOR_ROW_PROJECTIONS = 1,
  /* Saves the values at any level and despite the filters, within `capture_bytes`. */
  RANKSCOPE_TENSOR_CAPTURE = 2,
  RANKSCOPE_TENSOR_INFINITY_ALLOWED = 4,
  /* The axes give the local shape only. */
  RANKSCOPE_TENSOR_PLACEMENT_UNKNOWN = 8,
  /* It may be masked: infinity is allowed if all of it is negative. */
  RANKSCOPE_TENSOR_MAYBE_MASKED = 16,
  /* Values and axes are those of the last tensor that this thread recorded, so the fingerprint need
   * not be computed again. */
  RANKSCOPE_TENSOR_SAME_AS_LAST = 32,
  /* Negative infinity is allowed if its operation read a mask. The reader decides that. */
  RANKSCOPE_TENSOR_INHERITS_MASK = 64,
  /* A collective is still writing it. It is pending until rankscope_tensor_written. */
  RANKSCOPE_TENSOR_UNWRITTEN = 128,
  /* Saves the values at the `fingerprint` level too. */
  RANKSCOPE_TENSOR_KEEP_VALUES = 256,
  /* The values are also multiplied by the step's metric `loss_scale`, which may come later. */
  RANKSCOPE_TENSOR_LOSS_SCALED = 512
};

/* What rankscope_tensor saw, so that the caller can capture the operation's inputs. */
enum {
  RANKSCOPE_SAW_NON_FINITE = 1,
  RANKSCOPE_SAW_NON_FINITE_PADDING = 2,
  RANKSCOPE_SAW_ALLOWED_INFINITY = 4
};

enum {
  RANKSCOPE_COLLECTIVE_OTHER = 0,
  RANKSCOPE_COLLECTIVE_ALL_REDUCE = 1,
  RANKSCOPE_COLLECTIVE_ALL_GATHER = 2,
  RANKSCOPE_COLLECTIVE_REDUCE_SCATTER = 3,
  RANKSCOPE_COLLECTIVE_ALL_TO_ALL = 4,
  RANKSCOPE_COLLECTIVE_BROADCAST = 5,
  RANKSCOPE_COLLECTIVE_REDUCE = 6,
  RANKSCOPE_COLLECTIVE_GATHER = 7,
  RANKSCOPE_COLLECTIVE_SCATTER = 8,
  RANKSCOPE_COLLECTIVE_BARRIER = 9,
  RANKSCOPE_COLLECTIVE_SEND = 10,
  RANKSCOPE_COLLECTIVE_RECEIVE = 11
};

enum {
  RANKSCOPE_REDUCE_NONE = 0,
  RANKSCOPE_REDUCE_SUM = 1,
  RANKSCOPE_REDUCE_MAX = 2,
  RANKSCOPE_REDUCE_MIN = 3,
  RANKSCOPE_REDUCE_AVERAGE = 4,
  RANKSCOPE_REDUCE_PRODUCT = 5,
  RANKSCOPE_REDUCE_OTHER = 6
};

enum {
  RANKSCOPE_DEATH_SIGNAL = 0,
  RANKSCOPE_DEATH_EXCEPTION = 1,
  RANKSCOPE_DEATH_OUT_OF_MEMORY = 2,
  RANKSCOPE_DEATH_PEER_FAILURE = 3
};

enum {
  RANKSCOPE_LAUNCH_KERNEL = 0,
  RANKSCOPE_LAUNCH_COPY = 1,
  RANKSCOPE_LAUNCH_GRAPH = 2,
  RANKSCOPE_LAUNCH_SYNCHRONIZATION = 3,
  RANKSCOPE_LAUNCH_RECORDER = 4
};

enum {
  RANKSCOPE_CLOSE_INTERRUPTED = 1,
  /* Leaves the recorder's memory in place, for a thread that is still within a call, as one whose
   * launch blocks behind a stuck collective. What that thread goes on to record is lost. */
  RANKSCOPE_CLOSE_IN_USE = 2
};

/* ---- Opening and describing a run ---- */

typedef struct RankscopeOptions {
  uint32_t struct_size;
  uint32_t flags;        /* RANKSCOPE_OPEN_* */
  const char* directory; /* Created if missing. All ranks of a run give the same one. */
  const char* run_id;    /* The same on all ranks, and different for each run. */
  int32_t rank;
  int32_t world_size; /* 0 means 1. */
  int32_t attempt;
  int32_t level;
  const char* steps; /* Filters: "0-2,100-/50", "layers.*.attn.*,loss", "0,4-7". */
  const char* sites;
  const char* ranks;
  const char* row_projection_sites; /* Sites whose token tensors all get row projections. */
  uint64_t ring_bytes;              /* For each thread. 0 means 8 MiB. */
  uint64_t segment_bytes;           /* 0 means 64 MiB. */
  uint64_t capture_bytes;           /* The total for RANKSCOPE_TENSOR_CAPTURE. 0 means 64 MiB. */
  int32_t when_full;
  /* 0, or a file to which Python's faulthandler writes before it passes a signal on. Its frames are
   * added to the record of that death. */
  int32_t traceback_descriptor;
  /* The most that the folder may hold, at least 4 MiB a rank: the run's middle is deleted, and the
   * three sizes above are lowered. 0 means a limit that suits the disk, and UINT64_MAX none. */
  uint64_t max_bytes;
  int32_t recorded_by;
  int32_t reserved;
} RankscopeOptions;

typedef struct RankscopeAttribute {
  uint32_t struct_size;
  int32_t type; /* RANKSCOPE_VALUE_*: which of the three values is set. */
  const char* key;
  int64_t integer;
  double real;
  const char* text;
} RankscopeAttribute;

RANKSCOPE_API uint32_t rankscope_abi_version(void);

/* Why this thread's last call that returns a status failed. Valid until its next such call. */
RANKSCOPE_API const char* rankscope_last_error(void);

/* On failure `*recorder` is NULL, which the job can go on using. */
RANKSCOPE_API int32_t rankscope_open(const RankscopeOptions* options, RankscopeRecorder** recorder);

/* Adds attributes to a section of the run header, replacing those with the same keys. */
RANKSCOPE_API int32_t rankscope_describe(RankscopeRecorder* recorder, int32_t section,
                                         const RankscopeAttribute* attributes, size_t count);

/* Declares a group that this rank belongs to, before placements or collectives name it. */
RANKSCOPE_API int32_t rankscope_declare_group(RankscopeRecorder* recorder, const char* name,
                                              const int32_t* ranks, size_t count);

/* States in the run header that the trace lacks `what`, replacing an earlier `why` for it. */
RANKSCOPE_API int32_t rankscope_omit(RankscopeRecorder* recorder, const char* what,
                                     const char* why);

/* Returns once everything recorded so far is in a segment. Not needed to survive a crash. */
RANKSCOPE_API int32_t rankscope_flush(RankscopeRecorder* recorder);

/* Flushes, marks the trace as complete, and frees the recorder. `flags` is RANKSCOPE_CLOSE_*. */
RANKSCOPE_API int32_t rankscope_close(RankscopeRecorder* recorder, int32_t exit_code,
                                      uint32_t flags);

/* ---- Operations ---- */

/* Where a record belongs. Passed to each call, since autograd moves work between threads. */
typedef struct RankscopeWhere {
  uint32_t struct_size;
  int32_t phase;
  int64_t step;       /* -1 outside any step. */
  int32_t microbatch; /* -1 outside any microbatch. */
  uint32_t call;
  uint32_t recompute_pass;
  uint32_t virtual_stage;
  const char* site;
  RankscopeId scope; /* The enclosing scope or collective. */
} RankscopeWhere;

typedef struct RankscopeScope {
  uint32_t struct_size;
  int32_t kind;
  const char* name;
  const RankscopeId* inputs; /* The tensors that it reads. Zeros are skipped. */
  size_t input_count;
  uint64_t reduction_length;
  const RankscopeAttribute* attributes;
  size_t attribute_count;
  int32_t operation_class;    /* RANKSCOPE_CLASS_* */
  int32_t inputs_inferred;    /* Not 0: `inputs` is what it may have read. */
  uint64_t unrecorded_inputs; /* How many tensors it reads that a filter left without an id. */
} RankscopeScope;

typedef struct RankscopeCollective {
  uint32_t struct_size;
  int32_t kind;
  const char* group;
  uint64_t sequence; /* Counted from 0 for each group; for sends, for each ordered pair in it. */
  int32_t peer;      /* The global rank of the other end or the root, or -1. */
  int32_t dtype;
  int32_t reduce_op;
  int32_t device_kind;
  int32_t device_index;
  int32_t reserved;
  void* stream;
  uint64_t send_count; /* In elements. */
  uint64_t receive_count;
  const uint64_t* send_splits; /* Each NULL, or `split_count` long. */
  const uint64_t* receive_splits;
  size_t split_count;
  const RankscopeId* inputs;
  size_t input_count;
  uint64_t timeout_ns; /* After this long a watchdog ends the process. 0 if none does. */
} RankscopeCollective;

typedef struct RankscopeLaunch {
  uint32_t struct_size;
  int32_t planned; /* Not 0: planned for `target`, and not run. */
  const char* kernel;
  const char* target;
  const char* error; /* Why the launch was refused, or NULL. */
  int32_t device_kind;
  int32_t device_index;
  void* stream;
  int64_t grid[3];
  int64_t block[3];
  uint64_t static_shared_bytes;
  uint64_t dynamic_shared_bytes;
  uint64_t correlation;
  uint32_t registers;
  uint32_t reserved;
  int64_t kind; /* RANKSCOPE_LAUNCH_* */
} RankscopeLaunch;

typedef struct RankscopeCompletion {
  uint32_t struct_size;
  int32_t outcome;
  const char* message;
  uint64_t device_start_ns;
  uint64_t device_end_ns;
  uint64_t static_shared_bytes; /* Of a launch, if they were not known when it was made. */
  uint32_t registers;
  uint32_t reserved;
} RankscopeCompletion;

typedef struct RankscopeCandidate {
  uint32_t struct_size;
  uint32_t refusal_count;
  const char* name;
  const char* const* refusals;
} RankscopeCandidate;

typedef struct RankscopeDecision {
  uint32_t struct_size;
  uint32_t reserved;
  const char* subject;
  const char* requested; /* NULL if the choice was left open. */
  const char* chosen;    /* NULL if no candidate was usable. */
  const RankscopeCandidate* candidates;
  size_t candidate_count;
  const RankscopeAttribute* attributes;
  size_t attribute_count;
} RankscopeDecision;

/* Call these two before the work starts, and rankscope_end with their id after it. */
RANKSCOPE_API RankscopeId rankscope_begin_scope(RankscopeRecorder* recorder,
                                                const RankscopeWhere* where,
                                                const RankscopeScope* scope);
RANKSCOPE_API RankscopeId rankscope_begin_collective(RankscopeRecorder* recorder,
                                                     const RankscopeWhere* where,
                                                     const RankscopeCollective* collective);

/* Any thread may end a scope. Only the step of `where` is stored again. Id 0 is ignored. */
RANKSCOPE_API void rankscope_end(RankscopeRecorder* recorder, const RankscopeWhere* where,
                                 RankscopeId id, int32_t outcome, const char* message);

RANKSCOPE_API RankscopeId rankscope_launch(RankscopeRecorder* recorder, const RankscopeWhere* where,
                                           const RankscopeLaunch* launch);

/* Not 0 if RANKSCOPE_OPEN_TRACE_KERNELS took effect, so that launches are on record already. */
RANKSCOPE_API int32_t rankscope_traces_kernels(RankscopeRecorder* recorder);

/* While `paused` is not 0, CUPTI is left to another profiler, and no kernel is recorded. */
RANKSCOPE_API void rankscope_pause_kernels(RankscopeRecorder* recorder, int32_t paused);

/* While `own` is not 0, this thread's kernels are the writer's own, and no part of the job. */
RANKSCOPE_API void rankscope_own_kernels(RankscopeRecorder* recorder, int32_t own);

/* Fills `where`, whose struct_size must be set, with the scope that this thread began last, or with
 * the innermost open one if kernels are traced. Its site is valid until the thread's next call.
 * Returns 0 if the thread has no place, or if it has one but is doing the recorder's own work. */
RANKSCOPE_API int32_t rankscope_current_place(RankscopeRecorder* recorder, RankscopeWhere* where);

/* Reports that a launch, or a scope or collective that ended as enqueued, has finished. */
RANKSCOPE_API void rankscope_complete(RankscopeRecorder* recorder, const RankscopeWhere* where,
                                      RankscopeId id, const RankscopeCompletion* completion);

RANKSCOPE_API void rankscope_decision(RankscopeRecorder* recorder, const RankscopeWhere* where,
                                      const RankscopeDecision* decision);

/* ---- Tensors ---- */

#define RANKSCOPE_MAX_AXES 8
#define RANKSCOPE_PADDING (-1)

/* The index on a token axis. `copy` tells apart rows made from one token, such as by expert. */
#define RANKSCOPE_TOKEN_KEY(copy, sample, position) \
  (((int64_t)(copy) << 52) | ((int64_t)(sample) << 28) | (int64_t)(position))

/* `length` local indices that map to the global ones from `start`, or are RANKSCOPE_PADDING. */
typedef struct RankscopeRange {
  int64_t start;
  int64_t length;
} RankscopeRange;

/* Give `ranges` (their lengths add up to `size`), or `indices`, or neither for a whole axis. */
typedef struct RankscopeAxis {
  uint32_t struct_size;
  int32_t role;
  int64_t size;
  int64_t stride; /* In elements; may be 0 or negative. */
  /* The whole size without padding; for tokens, the positions in a sample. 0 means `size`. */
  int64_t extent;
  const RankscopeRange* ranges;
  size_t range_count;
  const int64_t* indices; /* `size` long, in host memory. */
} RankscopeAxis;

typedef struct RankscopeTensor {
  uint32_t struct_size;
  uint32_t flags; /* RANKSCOPE_TENSOR_* */
  const char* name;
  const void* data;
  int32_t dtype;
  int32_t role;
  int32_t reduction;
  int32_t device_kind;
  int32_t device_index;
  uint32_t axis_count; /* 0 for a scalar. */
  const RankscopeAxis* axes;
  void* stream;
  const char* replicated_over; /* Group names, separated by commas. */
  const char* partial_over;
  double scale; /* The factor that the layout or loss scaling puts on the values. 0 means 1. */
  /* NULL, or lends the job's threads to the fingerprint of a large host tensor. It must call
   * `task(argument, i)` once for each i below `count`, on any threads, and return when all those
   * calls have. The result does not depend on the threads. */
  void (*run_tasks)(void* pool, void (*task)(void* argument, size_t index), void* argument,
                    size_t count);
  void* pool; /* Passed to `run_tasks`. */
} RankscopeTensor;

/* A fingerprint that a device computed, as docs/trace-format.md specifies it. */
typedef struct RankscopeFingerprint {
  uint32_t struct_size;
  uint32_t sketch_version;
  uint64_t count;
  double min;
  double max;
  double sum;
  double sum_of_squares;
  uint64_t nan_count;
  uint64_t positive_inf_count;
  uint64_t negative_inf_count;
  uint64_t zero_count;
  uint64_t first_non_finite_row;
  uint64_t first_non_finite_column;
  uint64_t padding_count;
  uint64_t padding_non_finite_count;
  uint64_t first_padding_non_finite_row;
  uint64_t first_padding_non_finite_column;
  uint64_t hash;
  const double* sketch;
  size_t sketch_count;
  const double* row_profile;
  size_t row_profile_count;
  const double* column_profile;
  size_t column_profile_count;
  const float* row_projections;
  size_t row_projection_count;
  const void* values; /* In host memory, row-major; or NULL. */
  uint64_t value_bytes;
  uint32_t element_bytes;
  uint32_t flags; /* The tensor's RANKSCOPE_TENSOR_*. */
} RankscopeFingerprint;

/* 0 if rankscope_tensor would record only a capture here, which lets a caller skip building a
 * placement. Otherwise the level, which tells a device whether to send values. */
RANKSCOPE_API int32_t rankscope_wants_tensors(RankscopeRecorder* recorder,
                                              const RankscopeWhere* where);

/* Host memory is read in place, before the call returns. A device's tensor is recorded as pending
 * until rankscope_tensor_result, unless RANKSCOPE_OPEN_READ_DEVICES takes care of that, in which
 * case the call launches a kernel and may block. `saw` may be NULL; it gets RANKSCOPE_SAW_*. */
RANKSCOPE_API RankscopeId rankscope_tensor(RankscopeRecorder* recorder, const RankscopeWhere* where,
                                           const RankscopeTensor* tensor, uint32_t* saw);

/* Reads a tensor that was recorded as unwritten, as rankscope_tensor would have. `where` is as
 * then. */
RANKSCOPE_API void rankscope_tensor_written(RankscopeRecorder* recorder,
                                            const RankscopeWhere* where, RankscopeId id,
                                            const RankscopeTensor* tensor);

/* Between these two, the fingerprints of this thread's small CUDA tensors may be put off, to share
 * a launch. Until the end, those tensors must stay alive and unchanged. Batches do not nest. */
RANKSCOPE_API void rankscope_begin_batch(RankscopeRecorder* recorder);
RANKSCOPE_API void rankscope_end_batch(RankscopeRecorder* recorder);

/* With RANKSCOPE_OPEN_READ_DEVICES, readies a GPU for fingerprints, whatever the step and site
 * filters say. That may wait for all its kernels, so call it while none waits for a peer. Otherwise
 * the GPU's first tensor or collective, other than a barrier, does it. `stream` is the caller's. */
RANKSCOPE_API void rankscope_open_device(RankscopeRecorder* recorder, int32_t device_index,
                                         void* stream);

/* Waits for the fingerprints that GPUs still owe, as rankscope_close does; later ones are lost. For
 * a trace that closes at exit, when CUDA may be gone. */
RANKSCOPE_API void rankscope_finish_devices(RankscopeRecorder* recorder);

/* Delivers a pending tensor's fingerprint, from any thread. `where` is the tensor's. */
RANKSCOPE_API void rankscope_tensor_result(RankscopeRecorder* recorder, const RankscopeWhere* where,
                                           RankscopeId tensor, const RankscopeFingerprint* result);

/* ---- Outcomes. No filter applies to these. ---- */

typedef struct RankscopeFailedCheck {
  uint32_t struct_size;
  uint32_t reserved;
  const char* rule;
  const char* tensor;
  const char* message;
  const RankscopeAttribute* evidence;
  size_t evidence_count;
} RankscopeFailedCheck;

typedef struct RankscopeFrame {
  uint32_t struct_size;
  uint32_t line;
  const char* function;
  const char* file;
  uint64_t offset;
} RankscopeFrame;

typedef struct RankscopeDeath {
  uint32_t struct_size;
  int32_t kind;
  int32_t signal;
  int32_t reserved;
  const char* message;
  const RankscopeFrame* frames; /* Innermost first. */
  size_t frame_count;
} RankscopeDeath;

/* The process has done no recorded work for `idle_ns`, and this is where it is. */
typedef struct RankscopeStall {
  uint32_t struct_size;
  uint32_t reserved;
  uint64_t idle_ns;
  const RankscopeFrame* frames; /* Innermost first. */
  size_t frame_count;
} RankscopeStall;

RANKSCOPE_API void rankscope_failed_check(RankscopeRecorder* recorder, const RankscopeWhere* where,
                                          const RankscopeFailedCheck* check);
RANKSCOPE_API void rankscope_metric(RankscopeRecorder* recorder, const RankscopeWhere* where,
                                    const char* name, double value);
RANKSCOPE_API void rankscope_death(RankscopeRecorder* recorder, const RankscopeWhere* where,
                                   const RankscopeDeath* death);
RANKSCOPE_API void rankscope_stall(RankscopeRecorder* recorder, const RankscopeWhere* where,
                                   const RankscopeStall* stall);

/* Counts records that were dropped before they reached the recorder. */
RANKSCOPE_API void rankscope_count_lost(RankscopeRecorder* recorder, uint64_t count);

/* All records lost so far, for any cause. */
RANKSCOPE_API uint64_t rankscope_lost_records(RankscopeRecorder* recorder);

/* ---- Rankscope's rules, for writers in other languages. These need no recorder. ---- */

/* 1 or 0, as the filters of RankscopeOptions would choose. An empty list or pattern chooses all. -1
 * if it is malformed, and rankscope_last_error says why. */
RANKSCOPE_API int32_t rankscope_list_holds(const char* list, int64_t number);
RANKSCOPE_API int32_t rankscope_sites_match(const char* patterns, const char* site);

/* `text` with three stars for each credential: those with a known shape, and those that the
 * process's environment, its command line or the further `arguments` hold. Valid until this
 * thread's next such call, and empty if memory ran out. */
RANKSCOPE_API const char* rankscope_without_secrets(const char* text, const char* const* arguments,
                                                    size_t argument_count);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* RANKSCOPE_RANKSCOPE_H */
