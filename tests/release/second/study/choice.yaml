task: choice
dataset_path: json
dataset_kwargs: {data_files: {test: items.jsonl}, cache_dir: cache}
test_split: test
output_type: multiple_choice
doc_to_text: "{{prompt}}"
doc_to_choice: ["noise .", "signal ."]
doc_to_target: 0
