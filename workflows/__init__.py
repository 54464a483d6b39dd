"""Commands that combine several of the other packages.

- `adaptation`: from a user's pairs to a panel with verified INT8 files, within a time budget.
- `android_bundle`: the model assets of the Android app.
- `demo`: a before-and-after image.
- `export_table`: the size and accuracy of every network in every export format.
- `find_landmarks`: the landmarks of a directory of face images.
- `legacy_runtimes`: compatibility with onnx2tf, TensorFlow and tflite-runtime.
"""
