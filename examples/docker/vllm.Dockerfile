# A vLLM image that starts warm with no registry. The build needs no GPU.
#
#   kernelpkg record --name chat --publish REGISTRY --key release.key -- vllm serve MODEL
#   python -m build --wheel --outdir . PATH/TO/kernelpkg
#   docker build -f vllm.Dockerfile --build-arg PUBLIC_KEY=ed25519:... .
#
# Record in the same base image, on the GPU that is named below.
FROM vllm/vllm-openai:v0.25.1

COPY kernelpkg-*.whl /tmp/
RUN python3 -m pip install --no-cache-dir /tmp/kernelpkg-*.whl

ARG PUBLIC_KEY
RUN KERNELPKG_CACHE=/opt/kernels/cache KERNELPKG_TRUSTED_KEYS="$PUBLIC_KEY" KERNELPKG_GPU="NVIDIA H200" kernelpkg download-kernels chat --registry https://kernels.example.com --arch 9.0

ENV KERNELPKG_PATH=/opt/kernels/cache
ENTRYPOINT ["kernelpkg", "run", "chat", "--shipped-tuning", "--", "vllm", "serve"]
