"""The face stage, which improves the faces in a frame that the first-stage network has restored.

- `download`: obtains MediaPipe's detector and face mesh models.
- `detector`: finds faces and their five landmarks with those models.
- `refiner`: runs the face network on each face and blends its output into the frame.
"""
