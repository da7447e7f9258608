// Failures between processes: collectives, launchers and schedulers.
#include "viewer/logs/rules.h"

namespace rankscope::logs {
namespace {

using enum Role;
using analysis::Kind;

constexpr std::string_view other_nodes =
    "Which process failed first. Its error is not in this text.";
constexpr std::string_view all_logs =
    "Put every node's log in one folder and run rankscope explain on it. If none shows an error: "
    "{record}";

// clang-format off
constexpr Rule rules[] = {
    // Collectives. Their "Rank N" counts within the group, so it is a `member`.
    {"mismatch", "Detected mismatch between collectives",
     R"(Detected mismatch between collectives on ranks(?:\. Rank (?P<member>\d+) is running (?:inconsistent )?collective: CollectiveFingerPrint\((?P<call>.*?)(?:, TensorDeviceTypes|\))(?:.*?but Rank (?P<peer>\d+) is running collective: CollectiveFingerPrint\((?P<other>.*?)(?:, TensorDeviceTypes|\)))?)?)",
     origin, Kind::collective_mismatch, blameless, "Ranks made different calls in one collective", "", ""},
    {"gloo-size", "op.preamble.length <= op.nbytes|Received data size doesn't match|message truncated : receiving",
     R"(op\.preamble\.length <= op\.nbytes(?:\. (?P<sizes>\d+ vs \d+))?|Received data size doesn't match|message truncated : receiving)",
     origin, Kind::collective_mismatch, blameless,
     "Ranks passed different sizes to one collective<< ({sizes} bytes)>>",
     "Which side is wrong. The rank that reports it only received more than it expected.",
     "Compare every rank's calls: {record}"},
    {"nccl-timeout", "Watchdog caught collective",
     R"((?:\[Rank (?P<member>\d+)\] )?Watchdog caught collective operation timeout(?:: Work\w+\((?:SeqNum=(?P<sequence>\d+), )?OpType=(?P<operation>\w+)(?:, NumelIn=(?P<elements>\d+))?(?:.*?Timeout\(ms\)=(?P<milliseconds>\d+))?)?)",
     waiting, Kind::hang},
    {"nccl-progress", "Timeout at NCCL work|detected by watchdog at work",
     R"((?:\[PG (?:ID )?(?P<local_group>\d+)(?: PG GUID)? ?(?P<group>\d*\(\w*\)|\d+ )? ?Rank (?P<member>\d+)\].{0,50}?)?(?:Timeout at NCCL work|detected by watchdog at work(?: sequence id)?): (?P<sequence>\d+)(?:.*?last enqueued (?:NCCL )?work: (?P<enqueued>-?\d+), last completed (?:NCCL )?work: (?P<completed>-?\d+))?)",
     waiting, Kind::hang},
    {"nccl-dump", "Received a dump signal|Received a timeout signal",
     R"((?:\[PG (?:ID )?(?P<local_group>\d+)(?: PG GUID)? ?(?P<group>\d*\(\w*\)|\d+ )? ?Rank (?P<member>\d+)\] +)?Received a (?:dump|timeout) signal(?: due to a collective timeout)? from +(?:(?P<own>this local rank)|rank +(?P<sender>\d+)|another rank)(?:.*?Last enqueued NCCL work: +(?P<enqueued>-?\d+), +last completed NCCL work: +(?P<completed>-?\d+))?)",
     waiting, Kind::hang},
    {"watchdog-stuck", "watchdog got stuck|Heartbeat monitor timed out",
     R"(watchdog got stuck for|Heartbeat monitor timed out)", waiting, Kind::hang},
    {"gloo-timeout", "Timed out waiting ",
     R"(Timed out waiting (?P<milliseconds>\d+)ms for (?P<operation>\w+) operation)", waiting, Kind::hang},
    {"monitored-barrier", "failed to pass monitoredBarrier",
     R"(Ranks? (?P<absent>\d[\d, ]*) failed to pass monitoredBarrier)", waiting, Kind::hang},
    {"store-timeout", "wait timeout after|Socket Timeout|store based barrier|clients joined|RendezvousTimeoutError|Timeout waiting for key|DistStoreError",
     R"(wait timeout after (?P<milliseconds>\d+)ms|Socket Timeout|Timed out initializing process group in store based barrier|Timed out after \d+ seconds waiting for clients\. (?P<joined>\d+/\d+) clients joined|RendezvousTimeoutError|Timeout waiting for key|DistStoreError)",
     waiting, Kind::hang, recoverable},
    {"hccl-timeout", "EI0002|EI0006|Notify register times out|Getting socket times out|HCCL watchdog thread terminated|507048|507046",
     R"(EI000[26]|Notify register times out|Getting socket times out|HCCL watchdog thread terminated with exception|error code(?: is |: ?)50704[68])",
     waiting, Kind::hang},
    {"peer-closed", "Connection closed by|Connection reset by peer|Connection was likely closed|failed to recv, got 0|Broken pipe|RendezvousConnectionError|RendezvousClosedError|DistNetworkError|Application timeout caused pair",
     R"(Connection closed by (?:remote )?peer|(?:^|[^4]\] |[^\]] |:)Connection reset by peer|Connection was likely closed|failed to recv, got 0 bytes|(?:Dist\w+Error|c10d|gloo|TCPStore).*?Broken pipe|Rendezvous(?:Connection|Closed)Error|DistNetworkError|Application timeout caused pair closure)",
     lost_peer, Kind::crash, blameless | recoverable,
     "A peer's connection closed, so another process ended first", other_nodes, all_logs},
    {"nccl-remote", "ncclRemoteError|remote process exited",
     R"(ncclRemoteError|remote process exited or there was a network error)",
     lost_peer, Kind::crash, blameless, "NCCL lost a peer: another process ended first, or the network failed",
     other_nodes, all_logs},
    {"nccl-aftermath", "To avoid data inconsistency|Some NCCL operations have failed|communicator was aborted",
     R"(To avoid data inconsistency|Some NCCL operations have failed|NCCL communicator was aborted)",
     aftermath, Kind::crash, blameless, "NCCL's watchdog ended the process after an earlier failure",
     "That failure, which is not in this text.", all_logs},

    // The network
    {"infiniband", "Got completion ",
     R"(Got completion (?:from peer (?P<peer>[^<\s]+)\S* )?with (?:error |status=)(?P<status>\w+))",
     transport, Kind::crash, blameless,
     "An InfiniBand transfer failed<< to {peer}>> with status {status}",
     "Whether the link failed or the peer died. Status 12 means that the peer stopped answering.",
     "Read that peer's log. If it shows no error, check the ports (ibstat), NCCL_IB_HCA and NCCL_IB_GID_INDEX."},
    {"nccl-error", "NCCL error|ncclSystemError|ncclInternalError|ncclUnhandledCudaError|ncclInvalidUsage",
     R"(NCCL error.*?(?P<problem>unhandled (?:system|cuda) error|internal error|invalid usage)|(?P<problem2>nccl(?:SystemError|InternalError|UnhandledCudaError|InvalidUsage)))",
     transport, Kind::exception, blameless, "NCCL failed: {problem}",
     "Whether the fault is in this process, in a peer or in the network.",
     "Rerun with NCCL_DEBUG=INFO and explain every node's log. Check NCCL_SOCKET_IFNAME and the size of /dev/shm."},
    {"connect", "client socket has timed out|connectFullMesh failed|Unable to find address for",
     R"(client socket has timed out|Gloo connectFullMesh failed|Unable to find address for)",
     transport, Kind::config, blameless | recoverable, "A process could not reach the others while the job started",
     "Whether the address is wrong or blocked, or the first node never started.",
     "Check MASTER_ADDR, MASTER_PORT and GLOO_SOCKET_IFNAME on every node, and read the first node's log."},
    {"port-in-use", "ddress already in use|EADDRINUSE",
     R"(Error: .*?(?:[Aa]ddress already in use|EADDRINUSE))",
     origin, Kind::config, blameless | recoverable, "A port that the job listens on is taken", "",
     "End what is left of the previous job, or choose another --master-port."},
    {"socket-fallback", "NET/IB : No device found|Using network Socket|Failed to open libibverbs",
     R"(NET/IB : No device found|Using network Socket|Failed to open libibverbs)",
     hint, Kind::backend_fallback, blameless | harmless,
     "NCCL uses TCP sockets and not InfiniBand, which is slow between nodes and harmless on one", "",
     "If the nodes have InfiniBand or RoCE, install libibverbs and pass /dev/infiniband to the container."},
    {"trace-cache", "Invalidate trace cache", R"(Invalidate trace cache @ step \d+)",
     hint, Kind::collective_mismatch, blameless | harmless,
     "ZeRO-3 saw modules run in a new order. That is normal around evaluation, but hangs the job if ranks differ in it", "", ""},

    // How processes ended
    {"torchrun-failed", "failed (exitcode:",
     R"(failed \(exitcode: (?P<code>-?\d+)\) local_rank: (?P<local>\d+) \(pid: (?P<pid>\d+)\))",
     ending, Kind::crash, by_launcher},
    {"torchrun-summary", " (local_rank: ",
     R"((?:host +: (?P<host>\S+)\s[^\n]*\n?[^\n]*?)?rank +: (?P<rank>\d+) \(local_rank: (?P<local>\d+)\)(?s:.*?)exitcode *: (?P<code>-?\d+) \(pid: (?P<pid>\d+)\))",
     ending, Kind::crash, by_launcher | multiline},
    {"torchrun-signal", ") received by PID",
     R"(Signal (?P<signal>\d+) \(\w+\) received by PID (?P<pid>\d+))", ending, Kind::crash, by_launcher},
    // The command on this line is the last one started, so its --local_rank says nothing.
    {"deepspeed-exit", "exits with return code", R"(exits with return code = (?P<code>-?\d+))",
     ending, Kind::crash, by_launcher},
    {"spawn-exit", " terminated with signal| terminated with exit code",
     R"(process (?P<local>\d+) terminated with (?:signal (?P<signal>\w+)|exit code (?P<code>\d+)))",
     ending, Kind::crash, by_launcher},
    {"subprocess-signal", "died with <Signals", R"(died with <Signals\.(?P<signal>\w+))",
     ending, Kind::crash, by_launcher},
    {"srun-exit", "srun: error: ",
     R"(srun: error: (?P<host>[^: ]+): tasks? (?:(?P<task>\d+)|(?P<tasks>[\d,-]+)): (?:Exited with exit code (?P<code>\d+)|(?P<signal>Segmentation fault|Killed|Aborted|Bus error|Terminated|Out Of Memory|Illegal instruction|Floating point exception)))",
     ending, Kind::crash, by_launcher},
    {"mpirun-exit", "noticed that process rank",
     R"(noticed that process rank (?P<task>\d+) with PID \d+ on node (?P<host>\S+) exited on\s+signal (?P<signal>\d+))",
     ending, Kind::crash, by_launcher | multiline},
    {"shell-exit", " Killed|Killed\n|Killed\r|Segmentation fault|(core dumped)",
     R"((?:^|line \d+: +\d+ )(?P<signal>Killed|Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point exception)(?: +\(core dumped\)|\s*$|  +\S))",
     ending, Kind::crash, by_launcher},
    {"native-crash", "Caught signal |received at time=|Fatal Python error: |] Signal: |Segfault encountered",
     R"((?:\[(?P<host>[\w.-]+) *:(?P<pid>\d+) *:\d+: *\d+\] )?Caught signal (?P<signal>\d+) \(|(?P<signal2>SIG[A-Z]+) received at time=|Fatal Python error: (?P<signal3>Segmentation fault|Aborted|Bus error|Illegal instruction|Floating.point exception)|:(?P<pid2>\d+)\] Signal: [\w ]+ \((?P<signal4>\d+)\)|(?P<signal5>Segfault) encountered)",
     ending, Kind::crash},
    {"oom-killer", "oom-kill event|oom_kill event|: Out Of Memory|exceeded memory limit|Out of memory: Kill|out of memory: Kill|OOMKilled|node running low on memory|killed due to memory pressure",
     R"(oom[-_]kill event|tasks? [\d,-]+: Out Of Memory|exceeded memory limit|[Oo]ut of memory: Kill(?:ed)? process (?P<pid>\d+)|OOMKilled|killed due to (?:the node running low on memory|memory pressure))",
     origin, Kind::out_of_memory, by_launcher | blameless,
     "The host ran out of memory, and a process was killed for it",
     "Which process grew. The one that is killed is only the largest.",
     "Ask for more host memory, or use fewer loader workers and less offloading. Loading or saving a checkpoint is the usual peak."},
    {"ray-worker", "A worker died or was killed|actor died unexpectedly|actor is dead because|ActorUnavailableError|WorkerCrashedError",
     R"(A worker died or was killed|The actor died unexpectedly|actor is dead because its (?:worker process|node) has died|ActorUnavailableError|WorkerCrashedError)",
     transport, Kind::crash, by_launcher | blameless, "A Ray worker died without an exception",
     "Why. SIGKILL for lack of host memory and a native crash are the usual causes.",
     "Read dmesg and /tmp/ray/session_latest/logs on that node, or run rankscope explain on that folder."},

    // The job as a whole
    {"scheduler", " CANCELLED AT ",
     R"((?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+(?: DUE (?:TO|to) (?P<reason>[A-Za-z]+(?: [A-Z][A-Za-z]+)*))?)",
     outside, Kind::crash, by_launcher | blameless, "Slurm stopped the job<< due to {reason}>>",
     "Whether the job was still making progress.",
     "Ask sacct for the reason and resume from the last checkpoint. If steps had stopped long before: {record}"},
    {"stopped", " death signal| got signal: |KeyboardInterrupt",
     R"(Received (?:Signals\.)?(?P<reason>\w+) death signal|Process \d+ got signal: (?P<reason2>\d+)|(?:^|[\]:)] )(?P<key>KeyboardInterrupt)\s*$)",
     outside, Kind::crash, by_launcher | blameless, "The job was stopped from outside<< by signal {reason}>><< by a {key}>>",
     "Who stopped it: a user, a scheduler, a closed terminal (signal 1), or the launcher after another node failed.",
     "Run rankscope explain on every node's log. torchrun takes SIGHUP even under nohup, so start it in tmux or with setsid."},
    {"launcher-error", "ChildFailedError|CalledProcessError|ProcessRaisedException|ProcessExitedException|Root Cause (first|Error executing job",
     R"(ChildFailedError|CalledProcessError: Command.*?(?:python|torchrun|deepspeed|accelerate)|Process(?:Raised|Exited)Exception|Root Cause \(first observed failure|Error executing job with overrides)",
     aftermath, Kind::exception, by_launcher | blameless, "The launcher reports that a process failed",
     "Why. The process's own output, which comes earlier, is not in this text.", all_logs},
    {"torchrun-closing", " closing signal |Unable to shutdown process",
     R"(Sending process (?P<pid>\d+) closing signal|Unable to shutdown process (?P<pid2>\d+))",
     aftermath, Kind::crash, by_launcher | blameless, "The launcher stopped its processes", other_nodes, all_logs},
    {"loader-stopped", "killed by signal: Terminated", R"(is killed by signal: Terminated)",
     aftermath, Kind::crash, blameless, "A DataLoader worker was told to stop", other_nodes, all_logs},
};
// clang-format on

}  // namespace

std::span<const Rule> cluster_rules() { return rules; }

}  // namespace rankscope::logs
