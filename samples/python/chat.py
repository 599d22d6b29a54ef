"""Asks a transformers model, prefilling what is new. Usage: chat.py ARCHIVE MODEL NAME TEXT"""

import sys

import kvtrie
import kvtrie.transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

path, folder, name, text = sys.argv[1:]
model, tokenizer = (
    AutoModelForCausalLM.from_pretrained(folder),
    AutoTokenizer.from_pretrained(folder),
)
ids = tokenizer(text, return_tensors="pt").input_ids

with kvtrie.open(path) as archive:
    cache = kvtrie.transformers.restore(archive, model, ids)
    print(f"restored {cache.get_seq_length()} of {ids.shape[1]} tokens")
    output = model.generate(ids, cache=cache, max_new_tokens=16, do_sample=False)
    kvtrie.transformers.save(archive, name, model, output, cache, replace=True)
print(tokenizer.decode(output[0, ids.shape[1] :]))
