#!/usr/bin/env bash
# The comparison with llama.cpp in docs/performance.md. DIR holds one model at a time, of up to 5 GB.
#   pip install llama-cpp-python && benchmarks/table.sh DIR [ROUNDS]
set -euo pipefail
here=$(dirname "$0") dir=$1 rounds=${2:-3}
mkdir -p "$dir"
work=$(mktemp -d "$dir/table.XXXXXX")
trap 'rm -rf "$work"' EXIT

compare() {  # MODEL TYPE PROMPT...
    local file=$work/$1-$2.gguf
    case $1 in
        smollm2) nopal convert smollm2 "$file" --type "$2" ;;
        moe | hybrid) python "$here/shaped_qwen.py" "$1" "$file" ;;
        latent | mamba) python "$here/shaped_hybrids.py" "$1" "$file" ;;
        *) python "$here/shaped_model.py" "$1" "$2" "$file" ;;
    esac
    sync "$file"
    for prompt in "${@:3}"; do
        python "$here/compare_speed.py" "$file" --rounds "$rounds" --prompt "$prompt"
    done
    rm "$file"
}

compare smollm2 Q8_0 512
for type in F16 Q4_K_M IQ3_XXS IQ2_M; do compare llama3.2-1b "$type" 512; done
compare hybrid Q4_K_M 512 16384
for type in Q8_0 Q4_K_M; do compare phi3.5-mini "$type" 512; done
compare moe Q4_K_M 512
for model in latent mamba; do compare "$model" Q4_K_M 512 4096; done
