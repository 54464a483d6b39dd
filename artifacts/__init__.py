"""The files that Underglass stores, and what they record. Nothing here imports torch.

- `panel`: a panel directory, with the fitted panel model and each network's weights and INT8 file.
- `safetensors_io`, `headers`, `migrations`: the container of panel models and weights, its typed headers, and the
  upgrade of earlier formats.
- `signature`, `model_metadata`, `quantization_params`, `flat_field`: the inputs, outputs and constants of an
  exported model.
- `lineage`, `licences`, `model_card`: which data a file was made from, under which terms, and the page that says so.
- `roles`: which network does which job, and the default panel.
"""
