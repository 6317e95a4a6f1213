"""A real Slurm cluster on loopback. A job in its partition `urgent` preempts those in `spot`."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.servers import free_port
from tests.support.waiting import until

# Slurm holds a requeued job back for `cred_expire`, which is 120 s by default. KillWait keeps its default of 30 s.
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/linear
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=spot Nodes=ALL PriorityTier=1 GraceTime={grace_time} Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    """Each node is a slurmd on this machine, and runs one job at a time."""

    def __init__(self, folder, nodes, grace_time):
        self.folder, self.nodes, self._daemons = folder, [f"node{number}" for number in range(nodes)], []
        lines = "\n".join(f"NodeName={node} NodeAddr=127.0.0.1 Port={free_port()}" for node in self.nodes)
        host = socket.gethostname().partition(".")[0]
        folder.mkdir()
        config = folder / "slurm.conf"
        config.write_text(CONFIG.format(host=host, port=free_port(), folder=folder, nodes=lines, grace_time=grace_time))
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._environment = os.environ | {"SLURM_CONF": str(config), "PATH": path}

    async def __aenter__(self):
        # Slurm resolves with AI_ADDRCONFIG, which finds nothing while 127.0.0.1 is the network's only address.
        self.run("ip", "address", "replace", "127.0.0.2/8", "dev", "lo")
        (self.folder / "key").write_bytes(os.urandom(128))
        files = {"key-file": "key", "socket": "munge.socket", "pid-file": "munge.pid", "seed-file": "seed"}
        self._start("munged", "--foreground", "--force", *(f"--{k}={self.folder / v}" for k, v in files.items()))
        await until((self.folder / "munge.socket").exists)
        self._start("slurmctld", "-D")
        for node in self.nodes:
            self._start("slurmd", "-D", "-N", node)
        await until(lambda: self.run("sinfo", "-hN", "-p", "spot", "-o", "%T").split() == ["idle"] * len(self.nodes))
        return self

    async def __aexit__(self, *_):
        try:
            self.run("scancel", "--me")
            await until(lambda: not self.run("squeue", "-h"), 60)
        finally:
            for daemon in reversed(self._daemons):
                daemon.terminate()
                daemon.wait(30)

    def _start(self, *command):
        with (self.folder / f"{command[0]}.log").open("ab") as log:
            self._daemons.append(subprocess.Popen(command, env=self._environment, stdout=log, stderr=log))

    def run(self, *command, **variables):
        options = {"env": self._environment | variables, "cwd": self.folder, "text": True, "timeout": 60}
        return subprocess.check_output(command, **options).strip()

    def submit(self, *arguments, **variables):
        return self.run("sbatch", "--parsable", *map(str, arguments), **variables)

    def job(self, id):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", id)))

    def restarts(self, id):
        return int(self.job(id)["Restarts"])

    def preempt(self, id):
        """Submits an urgent job that needs this job's node, and returns its id."""
        return self.submit("--partition=urgent", f"--nodelist={self.job(id)['NodeList']}", "--wrap=true")
