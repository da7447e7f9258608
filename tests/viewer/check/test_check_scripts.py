"""Launch scripts are expanded as Bash would expand them, and never run."""

import json
import subprocess

import pytest
from checking import MODEL, check, check_script, messages

from bench.accuracy import harness

TRAIN = f"pretrain_gpt.py {MODEL}"

# Each sets R. Bash gives the expected value.
SNIPPETS = [
    "A=3; B=$((A * (2 + $A) ** 2 / 4 % 7 - -1)); R=$B.$((A > 2 ? 010 : 1 / 0)).$((1 << A))",
    "A=2; ((A++)); let A*=5; declare -i B=A+1; R=$A.$B.$[A+1].$(expr $A \\* 2)",
    'R=${NOT_SET:-a b}${NOT_SET:+no}; E=; R+=${E-no}${E:-c}; : "${F:=d}"; R=$R$F',
    "P=/a/b.c/d.tar.gz; R=${P##*/}:${P%.*}:${P%%.*}:${P#/}:${P//./_}:${P/b/}:${P:3:3}:${#P}:${P^^}",
    'A=(one "two 2" # three\n four); A+=(five); R="${#A[@]}:${A[1]}:${A[-1]}:${A[*]:2}:${!A[@]}:"',
    'declare -A M=([7b]=32 ["70 b"]=80); M[x]=1; K="70 b"; R=${M[$K]}.${M[7b]}.${M[x]}',
    'R=\'a $B\'"c\\$d\\""e\\ f\\\ng',
    "S=13B; if [ $S = 7B ]; then R=a; elif [[ $S == 1* && ! -z $S ]]; then R=b; else R=c; fi",
    "case 8x7B in 7B | 13B) R=a ;; *x*) R=b ;; *) R=c ;; esac",
    "[ 2 -gt 10 ] && R=a || R=b; [[ abc =~ ^a.c$ ]] && R+=c; test -n x -a 1 -eq 1 && R+=d",
    "for i in {01..03} $(seq 2); do R+=$i; done; for ((i = 0; i < 9; i++)); do\n"
    "((i == 1)) && continue; ((i > 2)) && break; R+=-$i; done",
    'f() { local X=$1; shift; R="$X:$#:$*"; return; R=no; }; X=out; f a "b c" d; R+=$X',
    'set -- --tp 4; while [[ $# -gt 0 ]]; do case "$1" in --tp) R=t$2; shift 2;; esac; done',
    "X=1; R=$(cat <<END\nx$X\nEND\n)`echo b`$(dirname /a/b/c)$(basename /a/b)$(printf %s- 1 2)",
    "X=a; (X=b); X=c true; N=X; R=${!N}; eval \"R+=\\$$N\"; R+=$(echo '3 * 4' | tr '*' '+')",
    "IFS=, read -ra D <<< 0,1,2; R=n${#D[@]}.$(echo 0,1 | tr ',' '\\n' | wc -l)",
]


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_expansion_agrees_with_bash(tmp_path, snippet):
    command = ["bash", "-c", snippet + '\nprintf %s "$R"']
    expected = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    report = check_script(tmp_path, f'{snippet}\ntorchrun {TRAIN} --data-path "value:$R"')
    assert report["findings"][0]["details"] == [f"value:{expected} is not on this machine."]


def test_nothing_is_executed(tmp_path):
    made = tmp_path / "made"
    text = f"""touch {made}; A=$(touch {made}) B=`touch {made}`; echo > {made}; eval touch {made}
    bash -c 'touch {made}'; cat <(touch {made})
    torchrun --nproc_per_node $(touch {made}; nproc) {TRAIN} > {made}"""
    assert "$(nproc)" in check_script(tmp_path, text)["unknown"]
    assert not made.exists()


@pytest.mark.parametrize(
    ("text", "world"),
    [
        (f"N=4\nA=(--nproc_per_node $N\n--nnodes=3)\ntorchrun ${{A[@]}} {TRAIN} | tee log", 12),
        (
            f'A="--nproc-per-node 8 \\\n--nnodes 2"\npython -m torch.distributed.launch $A {TRAIN}',
            16,
        ),
        (f"CUDA_VISIBLE_DEVICES=0,1,2 torchrun --nproc_per_node gpu {TRAIN}", 3),
        (f"#SBATCH -N 4\n#SBATCH --ntasks-per-node=8 # all\nsrun -l python {TRAIN}", 32),
        (f"#SBATCH --nodes=4\nC='python {TRAIN}'\nsrun -n 20 bash -c \"$C\"", 20),
        (f"#SBATCH --nodes 5\nsrun torchrun --nnodes $SLURM_NNODES --nproc_per_node 2 {TRAIN}", 10),
        (f"C='mpirun -np 6 python {TRAIN}'\necho $C\neval $C", 6),
        (f"deepspeed --num_nodes 2 --num_gpus 7 {TRAIN}", 14),
        (f"msrun --worker_num 24 --local_worker_num 8 {TRAIN}", 24),
        ("NNODES=2 \\\nNPROC_PER_NODE=4 \\\nmegatron sft --model a/b --packing true", 8),
        ("export CUDA_VISIBLE_DEVICES=4,5\nmegatron pt --model a/b", 2),
    ],
)
def test_world_size(tmp_path, text, world):
    report = check_script(tmp_path, text)
    assert (report["verdict"], report["layout"]["world_size"]) == ("ok", world)


def test_an_unknown_value_is_named_and_can_be_supplied(tmp_path, monkeypatch):
    text = (
        f"torchrun --nproc_per_node $(nvidia-smi -L | wc -l) {TRAIN} --tp $((1 * $1)) --save $OUT"
    )
    report = check_script(tmp_path, text)
    assert report["verdict"] == "inconclusive"
    assert report["findings"][0]["evidence"]["unknown"] == ["$(nvidia-smi -L)", "$1"]
    assert "$OUT" in report["unknown"]

    def exit_code(argument):
        words = ["check", tmp_path / "train.sh", "--world-size", 12, "--", argument]
        return harness.rankscope(*words).returncode

    assert (exit_code(4), exit_code(3)) == (0, 1)
    monkeypatch.setenv("SPLIT", "3")
    report = check_script(tmp_path, f"torchrun --nproc_per_node 6 {TRAIN} --tp ${{SPLIT:-2}}")
    assert (report["verdict"], report["from_environment"]) == ("failed", ["SPLIT"])


@pytest.mark.parametrize(
    ("branch", "verdict"),
    [
        ('A="$A --log-throughput"', "ok"),
        ('A="$A --context-parallel-size 3"', "inconclusive"),
        ('A="--tp 4"', "inconclusive"),
        ('A="--tp 3"; exit 1', "ok"),
    ],
)
def test_a_branch_on_an_unknown_spoils_only_what_it_changes(tmp_path, branch, verdict):
    text = f'A="--tp 2"\nif [ "$(hostname)" = a ]; then {branch}; fi\n'
    report = check_script(tmp_path, text + f"torchrun --nproc_per_node 8 {TRAIN} $A")
    assert report["verdict"] == verdict


def test_a_proven_error_outranks_an_unknown(tmp_path):
    assert check_script(tmp_path, f"srun python {TRAIN} --tp 3")["verdict"] == "failed"


def test_sourced_flags_are_read_and_missing_ones_are_not_taken_for_none(tmp_path):
    text = f'source "$(dirname "$0")/layout.sh"\ntorchrun --nproc_per_node 8 {TRAIN} $LAYOUT'
    assert check_script(tmp_path, text)["verdict"] == "inconclusive"
    (tmp_path / "layout.sh").write_text("LAYOUT='--pp 4'")
    assert check_script(tmp_path, text)["layout"]["pp"] == 4


def test_the_worst_of_several_commands_is_reported(tmp_path):
    text = f"for tp in 1 3 2; do torchrun --nproc_per_node 6 {TRAIN} --tp $tp; done"
    assert messages(check_script(tmp_path, text)) == [
        "--tp 3 does not divide --num-attention-heads 16"
    ]


def test_a_faulty_command_that_may_not_be_the_one_to_run_is_inconclusive(tmp_path):
    text = f"if [ $TRIAL = 1 ]; then torchrun {TRAIN} --pp 2\nelse mpirun -n %d {TRAIN} --pp 2; fi"
    assert check_script(tmp_path, text % 4)["verdict"] == "inconclusive"
    assert check_script(tmp_path, text % 3)["verdict"] == "failed"


@pytest.mark.parametrize("ending", ["\\ \n", "\\\n # --lr 1 \\\n", "\n"])
def test_a_broken_continuation_is_an_error(tmp_path, ending):
    report = check_script(tmp_path, f"torchrun --nproc_per_node 2 {TRAIN} {ending} --tp 2")
    assert "--tp and the flags after it are lost" in messages(report)[0]


def test_another_commands_broken_continuation_is_not_the_jobs(tmp_path):
    text = f"torchrun {TRAIN}\npython plot.py \\ \n --out loss.png"
    assert check_script(tmp_path, text)["verdict"] == "ok"


def test_settings_in_a_file_are_not_taken_for_defaults(tmp_path):
    text = "NPROC_PER_NODE=2 megatron sft job.yaml"
    assert check_script(tmp_path, text)["verdict"] == "inconclusive"


def test_a_script_that_stops_before_its_launch_is_not_ok(tmp_path):
    launch = f"\ntorchrun --nproc_per_node 2 {TRAIN}"
    assert check_script(tmp_path, "((5 % 2)) && exit 1" + launch)["verdict"] == "inconclusive"
    assert check_script(tmp_path, '[ -z "$1" ] && exit 1' + launch)["verdict"] == "ok"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = f"# 训练\nTP=2\n\ntorchrun --nproc_per_node 8 \\\n {TRAIN} \\\n --tp $TP\n"
    clean = check_script(tmp_path, text)
    (tmp_path / "train.sh").write_text(text, encoding=encoding, newline="\r\n")
    assert check(tmp_path / "train.sh") == clean
    assert clean["layout"]["tp"] == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('\nA="open', "line 2"),
        ("# a\xa0--b\ntorchrun\xa0--nproc_per_node 2 a.py", "line 2 has a no-break space"),
        ("if true; then\n", "`fi` is missing"),
        ("(" * 500 + " a " + ") " * 500, "nested"),
        ("f() { f; }; f", "too"),
        ("A=a; while true; do A=$A$A; done", "limit"),
        ("while :; do while :; do :; done; done", "limit"),
        ("source $0", "too"),
        ("A='A[A]'; echo $((A))", "too deep"),
    ],
    ids=range(9),
)
def test_a_bad_script_gets_one_error(tmp_path, text, cause):
    (tmp_path / "bad.sh").write_text(text)
    result = harness.rankscope("check", tmp_path / "bad.sh")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr


def test_a_script_without_training_is_inconclusive(tmp_path):
    assert check_script(tmp_path, f"echo torchrun {TRAIN}")["verdict"] == "inconclusive"


def test_a_script_cannot_act_on_the_terminal(tmp_path):
    (tmp_path / "a.sh").write_text(f"torchrun {TRAIN} --data-path '\x1b[2J' --tp '\x1b[2J'")
    assert "\x1b" not in harness.rankscope("check", tmp_path / "a.sh").stdout


def test_ms_swift_takes_the_model_from_its_config(tmp_path):
    config = {"num_hidden_layers": 48, "num_attention_heads": 32, "num_experts": 60.0}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config}))
    text = "NPROC_PER_NODE=8 megatron sft --model %s --expert_model_parallel_size 8"
    assert check_script(tmp_path, text % "not/here")["verdict"] == "inconclusive"
    assert messages(check_script(tmp_path, text % tmp_path)) == [
        "--expert_model_parallel_size 8 does not divide num_experts 60 of config.json"
    ]
