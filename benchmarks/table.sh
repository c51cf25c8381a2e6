#!/usr/bin/env bash
# The comparison with llama.cpp in docs/performance.md. It writes 24 GB of models into DIR.
#   pip install llama-cpp-python && benchmarks/table.sh DIR [ROUNDS]
set -euo pipefail
here=$(dirname "$0") dir=$1 rounds=${2:-3}
mkdir -p "$dir"

compare() {
    local file=$dir/$1-$2.gguf
    [ -f "$file" ] || case $1 in
        moe | hybrid) python "$here/shaped_qwen.py" "$1" "$file" ;;
        *) python "$here/shaped_model.py" "$1" "$2" "$file" ;;
    esac
    python "$here/compare_speed.py" "$file" --rounds "$rounds" "${@:3}"
}

[ -f "$dir/smollm2-Q8_0.gguf" ] || nopal convert smollm2 "$dir/smollm2-Q8_0.gguf" --type Q8_0
compare smollm2 Q8_0 --rounds 9
compare llama3.2-1b Q4_K_M
compare llama3.2-1b Q4_K_M --prompt 4096
compare llama3.2-1b F16
compare phi3.5-mini Q4_K_M
compare phi3.5-mini Q8_0
compare mistral-7b Q4_K_M
compare moe Q4_K_M
compare hybrid Q4_K_M
for type in Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K IQ4_NL IQ4_XS; do
    compare llama3.2-1b "$type" --prompt 64 --decode 16
done
