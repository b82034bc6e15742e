# Applied twice: once for the objects, and once for their status.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Node
    metadata: {name: good}
    spec: {providerID: "aws:///eu-west-1a/i-1", unschedulable: true}
    status:
      capacity: {cpu: "4", memory: 16Gi, pods: "58", nvidia.com/gpu: "1"}
      allocatable: {cpu: 3920m}
      conditions: [{type: Ready, status: "True"}, {type: MemoryPressure, status: "False"}]
  - apiVersion: v1
    kind: Node
    metadata: {name: full}
    status: {conditions: [{type: Ready, status: "True"}, {type: DiskPressure, status: "True"}]}
  - apiVersion: v1
    kind: Node
    metadata: {name: silent}
    status: {conditions: [{type: Ready, status: Unknown}, {type: MemoryPressure, status: Unknown}]}

  - apiVersion: v1
    kind: Pod
    metadata:
      name: web-5d9c-a
      labels: &labels {app: web, pod-template-hash: 5d9c}
      ownerReferences: &owners [{apiVersion: apps/v1, kind: ReplicaSet, name: web-5d9c, uid: "1", controller: true}]
    spec:
      nodeName: good
      containers: &containers
        - {name: app, image: "web:1", resources: {requests: {cpu: 250m, memory: 64Mi}, limits: {memory: 1G}}}
    status:
      phase: Running
      hostIP: 10.0.0.1
      podIPs: [{ip: 10.0.1.5}, {ip: "fd00::5"}]
      startTime: "2024-01-01T00:00:00Z"
      conditions: [{type: Ready, status: "True"}]
      containerStatuses:
        - name: app
          image: "web:1"
          imageID: "web@sha256:ab"
          containerID: "containerd://c1"
          ready: true
          restartCount: 2
          state: {running: {}}
          lastState: {terminated: {reason: OOMKilled, exitCode: 137}}
  - apiVersion: v1
    kind: Pod
    metadata: {name: web-5d9c-b, labels: *labels, ownerReferences: *owners}
    spec: {nodeName: full, containers: *containers}
    status:
      phase: Running
      podIPs: [{ip: 10.0.1.6}]
      containerStatuses:
        - {name: app, image: "web:1", imageID: "", ready: false, restartCount: 7, state: {waiting: {reason: 'Crash"Loop'}}}
  - apiVersion: v1
    kind: Pod
    metadata: {name: web-5d9c-c, labels: *labels, ownerReferences: *owners}
    spec: {containers: *containers}
    status: {phase: Pending, conditions: [{type: PodScheduled, status: "False"}]}
  - apiVersion: v1
    kind: Pod
    metadata:
      name: proxy-x
      ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: proxy, uid: "2", controller: true}]
    spec: {nodeName: good, hostNetwork: true, containers: [{name: proxy, image: proxy, ports: [{containerPort: 9000}]}]}
    status: {phase: Running, hostIP: 10.0.0.1, podIPs: [{ip: 10.0.0.1}]}
  - apiVersion: v1
    kind: Pod
    metadata: {name: done}
    spec: {nodeName: good, containers: *containers}
    status: {phase: Succeeded, podIPs: [{ip: 10.0.1.7}]}

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: web}
    spec:
      replicas: 5
      selector: &selector {matchLabels: {app: web}}
      template: &template {metadata: {labels: {app: web}}, spec: {containers: [{name: app, image: web}]}}
    status: {replicas: 5, readyReplicas: 4, availableReplicas: 3, unavailableReplicas: 2}
  - apiVersion: apps/v1
    kind: ReplicaSet
    metadata:
      name: web-5d9c
      ownerReferences: [{apiVersion: apps/v1, kind: Deployment, name: web, uid: "3", controller: true}]
    spec: {replicas: 6, selector: *selector, template: *template}
    status: {replicas: 6, readyReplicas: 2, availableReplicas: 1}
  - apiVersion: apps/v1
    kind: ReplicaSet
    metadata: {name: web-old}
    spec: {replicas: 0, selector: *selector, template: *template}
    status: {replicas: 0}
  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: db}
    spec: {replicas: 3, selector: *selector, template: *template}
    status: {replicas: 3, readyReplicas: 2, availableReplicas: 1}
  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: proxy}
    spec: {selector: *selector, template: *template}
    status:
      {desiredNumberScheduled: 9, currentNumberScheduled: 8, numberMisscheduled: 0, numberReady: 7, numberAvailable: 6, numberUnavailable: 3}
  - apiVersion: batch/v1
    kind: Job
    metadata: {name: migrate}
    spec: &job {template: {spec: {restartPolicy: Never, containers: [{name: app, image: web}]}}}
    status: {active: 1, failed: 2, startTime: "2024-01-01T00:01:00Z"}
  - apiVersion: batch/v1
    kind: CronJob
    metadata: {name: nightly}
    spec: {schedule: "0 3 * * *", suspend: true, jobTemplate: {spec: *job}}
    status: {lastScheduleTime: "2024-01-01T03:00:00Z"}

  - apiVersion: v1
    kind: Service
    metadata: {name: shop}
    spec: {clusterIP: 10.96.0.50, ports: [{port: 80}]}
  - apiVersion: v1
    kind: Service
    metadata: {name: empty}
    spec: {clusterIP: 10.96.0.51, ports: [{port: 80}]}
  - apiVersion: networking.k8s.io/v1
    kind: Ingress
    metadata: {name: shop}
    spec: {defaultBackend: {service: {name: shop, port: {number: 80}}}}
  - apiVersion: v1
    kind: PersistentVolume
    metadata: {name: disk}
    spec: {capacity: {storage: 2Gi}, accessModes: [ReadWriteOnce], hostPath: {path: /disk}}
    status: {phase: Bound}
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: data}
    spec: {accessModes: [ReadWriteOnce], storageClassName: gp3, volumeName: disk, resources: {requests: {storage: 1Gi}}}
    status: {phase: Bound}
