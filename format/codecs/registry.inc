// The codecs. Each line names the function, in the codec's own folder, that returns it.
KVTRIE_CODEC(exact_codec)
KVTRIE_CODEC(lossy_codec)
KVTRIE_CODEC(model_codec)
KVTRIE_CODEC(tokens_codec)
KVTRIE_CODEC(coded_tokens_codec)
