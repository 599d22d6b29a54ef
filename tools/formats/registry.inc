// The cache formats, in the order in which they are asked about a file. Each line names the
// function, in the format's own folder, that returns it.
KVTRIE_FORMAT(llama_format)
KVTRIE_FORMAT(hdf5_format)
KVTRIE_FORMAT(safetensors_format)
