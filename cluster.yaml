# A Ray cluster on AWS: a head that only drives, and GPU workers that are added as runs ask for them.
# docs/clusters.md says how to use it, and how far it has been checked.
cluster_name: ray-rlhf
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray
  run_options: ["--ulimit nofile=65536:65536"]
  # The sandbox creates namespaces and mounts its own /proc, which Docker forbids by default.
  # Without the `code` reward or the `python` tool, remove these and initialization_commands.
  worker_run_options:
    - --security-opt seccomp=unconfined
    - --security-opt apparmor=unconfined
    - --security-opt systempaths=unconfined

# On the machine itself. Ubuntu 24.04 would give the sandbox's namespaces no rights.
initialization_commands:
  - sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0

head_node_type: head
available_node_types:
  head:  # on demand: the driver lives here, and a run does not outlive its head
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      # AWS's Deep Learning Base GPU AMI, which has Docker and an NVIDIA driver for CUDA 13.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpu_worker:  # one 24 GB GPU each. Remove InstanceMarketOptions for on-demand machines
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}

# Run `ray up` from a clone. A job brings its own copy of the code; this one installs the libraries.
file_mounts:
  ~/ray-rlhf-source: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [".gitignore"]
setup_commands:
  - conda install --yes --freeze-installed --channel conda-forge "bubblewrap>=0.7"
  - pip install --constraint ~/ray-rlhf-source/constraints.txt ~/ray-rlhf-source

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
