"""What each field means, for those whose model does not say. A name means the same in all models, unless it is listed
with its model."""

_WORDS = """
address: An IP address, or a GID in the form of one
arrivals: The MADs that have come from this source
attempts: The sizes and devices that were tried, in order
block_size: The bytes in one block of the pool
blocks: How many blocks lie in a row here
cabling: Where a simulated device is plugged in
cgroup: A cgroup's path
check: The check's name
class_version: The version of the management class
command: The process's name
connections: Ends of connections that rdmad has granted or counted
contexts: Open contexts of the device
count: How often it has happened
cqs: Completion queues, as the kernel counts them
cursor: `next` of the page before
detail: The facts, in a sentence or two for people
device: The device's name
device_id: The device's id, which outlasts a rename
devices: The RDMA devices
driver: The kernel's driver, such as mlx5
dropped: MADs that found no room
errno: The name of the call's error, such as ENOMEM
evidence: What was seen, for people
field: The input that is at fault
firmware: The firmware's version
first_exit: The first of its processes that ended badly
first_time: Of the first, in seconds since 1970
fix: What to do about it, for people
gid: The port's GID
gid_index: The GID's slot in its port's table
gid_type: ib, roce_v1 or roce_v2
gids: The slots of the GID table that are in use
guid: The node GUID
hca_handle: The most contexts that the kernel allows its cgroup on each device
hca_object: The most objects that the kernel allows its cgroup on each device
high_water_bytes: The most memory that the queue has taken
holder: A process as `pid:N`, or the name that a caller gave over HTTP
holders: Processes and names that hold something
hostname: The host's name
id: What names it in other calls
index: The slot in the GID table
inline: The bytes that a send may carry inline
items: This page of the list
job: The job's id, such as slurm:106
kind: Which kind it is
last_seen: In seconds since 1970
lid: The port's LID. 0 on RoCE
limit: The most items to give
CgroupLimit.limit: The figure in rdma.max
limit_bytes: The most that may be used
limit_value: The figure of that limit
live_jobs: Jobs that have used RDMA, and still have a process
locked_bytes: What has counted against its memlock limit
mad: The datagram, in base64
max: The most MADs to give
max_bytes: The most memory that the queue may take
max_connections: The most connections that the quota allows
max_inline: The most inline bytes that a QP can have
max_messages: The most MADs that may wait
max_mr: The most memory regions that the device says it can have
max_qp: The most queue pairs that the device says it can have
max_recv_wr: The deepest receive queue that could be made
max_send_wr: The deepest send queue that could be made
memlock_bytes: The memlock limit that the quota raises its processes to
memlock_limit_bytes: The process's memlock limit. Null if it has none
methods: The methods that it receives unasked
mgmt_class: The management class
monitor_only: The daemon makes no grants
mr_bytes: The sum of its memory regions' lengths
mrs: Memory regions, as the kernel counts them
mtu: The path's MTU, in bytes
name: Its name
narrow_paths: Paths on which connections had to lower their MTU
needs_grh: Packets with no GRH are lost
netdev: The GID's network interface
netdevs: The port's network interfaces
next: The cursor of the next page. Null on the last
noisiest: The sources that have sent most
numa_node: The NUMA node that the device is on
number: The port's number, from 1
offset: Where it starts in its slab, in bytes
pds: Protection domains, as the kernel counts them
peak: The most that it was seen to hold
peer: The other end's address
peers: Where its QPs were connected to
pid: The process's id
pinned_bytes: Memory that the kernel has pinned for it
pkey: The partition key
pkey_index: The key's slot in the port's partition table
pod: The uid of its Kubernetes pod
pool: The budget for the pool of buffers
pooled: Its buffers come from the pool
port: The port's number, from 1
ports: The device's ports
qps: Queue pairs
queue_bytes: The memory of its granted queues
queue_memory: The budget for queues
queued: MADs that wait to be read
queued_bytes: The memory that they take
quotas: The quotas that the caller may see, with their use
rate_gbps: The link's rate, in gigabits a second
reach: What the holder knows of the way to its peer
ready: The first scan of the devices has ended, and the books are restored
reason: Why it has less than it asked for
received: MADs that have arrived
recv_wr: The depth of the receive queue
refused: Why this was refused. Null if it was not
registrations: Registrations of slabs and of holders' own buffers
registrations_made: Registrations of a slab on a device, since the daemon started
reserve_target_bytes: How much the reserve is kept filled with
resource: hca_handle or hca_object
retry_cnt: How often a packet is sent again before the QP fails
send_wr: The depth of the send queue
service_level: The InfiniBand service level
setups_in_flight: Offers that are not yet confirmed
setups_waiting: Setups that wait for their turn
simulated: It comes from the simulator, and from no adapter
slab: The slab's id
slab_bytes: The size of one slab
slabs: The slabs of the pool that are held
slabs_made: Slabs that were given to holders, since the daemon started
slurm_job: The number of its Slurm job
stall: How a simulated device holds up its holders' calls
state: The state that it is in
status: The HTTP status
Exit.status: Its exit status. Null if a signal killed it
Mad.status: timed_out for a request that came back unanswered
subject: Whom the quota is for
summary: The verdict, in a sentence
tcp_connections: Connections that have fallen back to TCP
time: In seconds since 1970
timeouts: Requests that got no answer
title: The kind of problem, in a few words
total: The items on all pages
tracing: Whether failed calls are recorded
tracing_detail: How they are, or why not
traffic_class: The traffic class of its packets
transport: rdma or tcp
type: ib, roce_v1 or roce_v2
HttpProblem.type: A URI that names the kind of problem
uid: The user's id
unit: Its systemd unit
unusable_because: Why it gets no grants
usable: It can get grants
used: The figure in rdma.current
used_bytes: How much is in use
user: The user's name
verdict: Whether the node is fit for jobs
version: The daemon's release
why: Why it could not be made
"""

MEANINGS = {name: f"{words}." for name, _, words in (line.partition(": ") for line in _WORDS.strip().splitlines())}
