"""Samplers that produce training batches from simulated frames and real pairs.

`frame_sampler` yields full frames, and `crop_sampler` small crops or faces. Both take their simulated frames from
`frame_generator`. A batch depends only on the seed, the process index and the step, so a run resumes bit for bit
without a stored random state. Changing the order of the random draws changes the trained weights.
"""
