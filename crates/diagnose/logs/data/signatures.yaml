# How causes, failures without a known cause, and progress show in a line of a log. docs/diagnose.md explains the keys.
# Phrases match anywhere in a line, in any case. `a | b` is either; `$name` is one of the lists below.

lists:
  kubelet: >-
    .go: | kubelet | kube-proxy | register node | failed to list | failed to watch | api server | apiserver |
    logged in to the server | ensure lease | node lease | "leases" | csinode
  api: >-
    /api/v1/ | /apis/ | .eks.amazonaws.com | .eks.amazonaws.com.cn | register node | api server | api.internal. |
    kube-apiserver | failed to list *v1 | ensure lease | resourceversion=0 | fieldselector=
  registry: >-
    .dkr.ecr. | api.ecr. | pull image | pullimage | pulling image | errimagepull | imagepullbackoff |
    resolve reference | /manifests/ | registry
  imds: 169.254.169.254 | fd00:ec2::254 | /meta-data | ec2metadata | ec2imds | instance metadata
  local: 127.0.0.1:10 | localhost:10 | .sock | //./pipe/ | probe failed | failed calling webhook
  unreachable: >-
    i/o timeout | context deadline exceeded | client.timeout | handshake timeout | no route to host |
    network is unreachable | connection timed out | connect timeout | connectex | connection refused |
    connection reset | unreachable network | unreachable host | timed out | could not connect | unable to connect
  unresolved: >-
    no such host | server misbehaving | dial tcp: lookup | could not resolve | name resolution | could not be resolved
  cni: >-
    ipamd | aws-node | aws-k8s-agent | awsutils | describenetworkinterfaces | createnetworkinterface |
    attachnetworkinterface | assignprivateipaddresses | assignipv6addresses
  denied: unauthorizedoperation | accessdenied | not authorized to perform
  powershell: >-
    fullyqualifiederrorid | categoryinfo | parsererror | is missing the terminator | is not recognized as the name of a cmdlet |
    a parameter cannot be found | positional parameter cannot be found | cannot bind argument | missing an argument for parameter |
    running scripts is disabled | is not digitally signed | unexpected token '
  bootstrap: nodeadm | sandbox-image | cloud-final | kops-configuration | pluto | sundog | early-boot-config
  unit: failed with result | failed to start | failed at step | main process exited, code=exited | terminated unexpectedly

# Lines of nodes that go on to work, and of programs that have no part in joining.
noise: >-
  invalid capacity 0 on image filesystem | unhandled unknown content-type | amazon-ssm-agent | ssm-agent-worker |
  amazon-cloudwatch-agent | fluent-bit[ | sshd[ | audit[ | has been deprecated | non-fatal | nonfatal |
  failed to load cni during init | error installing egpu | module verification failed | joiner: cannot send boot logs

# Lines in which a program lists its settings. Their names and values may read like any failure.
settings: '] flag: --'

# Files of a folder or an archive that hold other programs' errors, or no log at all.
skipped: >-
  coredns | ebs-csi | efs-csi | fsx- | file-cache-csi | cni-metrics-helper | pod-identity-agent | nvidia-bug-report |
  firewall | iptables | ip6tables | sysctl | pkglist | metrics. | /ps. | /top. | procstat | amazon/ssm/ | docker-trace |
  security.evtx | microsoft-windows-

# What shows how far the node came. A mark is a milestone, or any other name that a failure below refers to.
progress:
  - {mark: launched, has: [launched nodeclaim | launched instance | launched machine]}
  - mark: booted
    has:
      - >-
        linux version | welcome to amazon linux | welcome to bottlerocket | welcome to ubuntu | windows is ready |
        windows sysprep configuration complete | ec2launch v2 service | ec2launch service
  - mark: userData
    has:
      - >-
        running 'modules:final' | userdata execution begins | user data format: | initialize user-data state |
        initializing user-data state | loading configuration.. | bootstrap userdata system | [eks-bootstrap] info: starting |
        initializing aws default configurations
  - {mark: runtime, has: [containerd successfully booted | started containerd]}
  - mark: kubelet
    has:
      - >-
        started kubernetes kubelet | started kubelet | starting kubelet | kubelet version" | kubelet version: |
        flag: --kubeconfig | eks windows startup task
  - {mark: kubeletRunning, has: ['"started kubelet" | ] started kubelet | attempting to register node | unable to register node']}
  - mark: registered
    has:
      - >-
        successfully registered node | node was previously registered | registered nodeclaim | registered node ip- |
        registered node i- | registerednode
  - {mark: registered, has: [syncloop add | syncloop (add, 'source="api" | "api"):'], regex: 'pods=\[[^]]|\): "[^"]'}
  - mark: ready
    has: [became ready | nodeready | kubeletready | kubelet is posting ready status | initialized nodeclaim]
    not: [wait | never | container became | pod became]
  - {mark: initialized, has: [initialized nodeclaim]}
  - {mark: answered, has: [': unauthorized | "unauthorized" | is forbidden', $kubelet], not: [$registry, $imds, $denied]}
  - {mark: configured, has: ['done!', nodeadm | init/init.go]}
  - {mark: described, has: [instance details populated | finished generate additional settings]}
  - {mark: metadata, has: ['windows is ready | meta-data is now available | user data format: | userdata execution begins']}
  - {mark: script, has: ['.ps1: | .ps1 : | userdata | user data | user-data | ec2launch']}
  - {mark: scriptsStatus, has: [cloud-final.service - execute]}
  - {mark: nodeupDone, has: ['total; 0 can run']}
  - {mark: scriptsDone, has: [finished at, cloud-init]}
  - {mark: scriptsDone, has: [finished execute cloud user | started execute cloud user | finished cloud-final]}
  - {mark: certified, has: ['is issued | certificate rotation deadline | certificate expiration is | approved,issued']}
  - {mark: sandbox, has: [returns sandbox id | observed pod startup duration | started container]}
  - {mark: pulled, has: [successfully pulled image | returns image reference]}
  - {mark: proxying, has: [caches are synced, endpoint slice | endpoints config]}
  - mark: overdue
    has:
      - >-
        registration ttl | registration timeout | registrationtimeout | failed to join the kubernetes cluster |
        nodecreationfailure | not registered within | nodenotfound | node not registered with cluster
  - mark: windows
    has:
      - >-
        ec2launch | windows is ready | windows sysprep | c:\programdata | c:\\programdata | c:\program files | start-eksbootstrap |
        userdata execution | connectex | microsoft windows | windows server | os=windows | os: windows | "platform": "windows" |
        windows2019 | windows2022 | windows2025 | windows_server | vpc-bridge
  - {mark: notAmazonLinux, has: [welcome to ubuntu | welcome to debian | -0ubuntu]}
  - {mark: nodeServiceRange, has: ['"servicecidr"'], regex: '\d\.\d+/\d'}
  - {mark: serviceAddress, has: [serviceipv4cidr], regex: '\d\.\d+/\d'}
  - {mark: serviceAddress, has: [default/kubernetes:https | kube-system/kube-dns:dns], regex: '\d\.\d+:(443|53)'}

# A line counts for the first signature here that it matches. Within a stage, the earlier signature is the likelier cause.
failures:
  # The network plugin calls EC2 and the API server too, and gets the same errors as a launch or the kubelet.
  - {causes: [R1], has: [unable to reach api server | failed to check api server connectivity], likely: true}
  - {causes: [R7], has: [insufficientfreeaddressesinsubnet | insufficientcidrblocks | privateipaddresslimitexceeded, $cni], until: [sandbox]}
  - {causes: [R1], has: [$denied, $cni], not: [runinstances | createfleet]}
  - {causes: [R2], has: [$denied, 'ecr:'], until: [pulled], repeats: 360}

  # Launch
  - {causes: [L4], has: [servicelinkedrolecreationnotpermitted | permission to create the service-linked role]}
  - {causes: [L2], has: [vcpulimitexceeded | maxspotinstancecountexceeded | instancelimitexceeded | more vcpu capacity than your current | max spot instance count exceeded]}
  - {causes: [L3], has: [insufficientfreeaddressesinsubnet | not enough free addresses in subnet]}
  - {causes: [L6], has: [invalid iam instance profile | iaminstanceprofile.name is invalid]}
  - {causes: [L7], has: [invalidamiid. | not authorized for image]}
  - {causes: [L7], has: [the image id, does not exist]}
  - {causes: [L8], has: [invalidkmskey | kms key provided is in an incorrect state | encrypted volume inaccessible], until: [booted]}
  - {causes: [L8], has: [client.internalerror | client error on launch], until: [booted], likely: true}
  - {causes: [L9], has: [is smaller than snapshot]}
  - {causes: [L10], has: [belong to different networks]}
  - {causes: [L11], has: [user data is limited to]}
  - {causes: [L12], has: [is not a valid tag key]}
  - causes: [L5]
    has: [unauthorizedoperation | not authorized to perform this operation | explicit deny in a service control policy]
    # The last is how the AWS CLI reports a call of the user's own script.
    not: [$kubelet, nodeadm | pluto | describeinstances, when calling the]
  - {causes: [L5], has: [$denied, runinstances | createfleet | createlaunchtemplate | iam:passrole]}
  - {causes: [L1], has: [insufficientinstancecapacity | unfulfillablecapacity | do not have sufficient | no spot capacity available | insufficienthostcapacity]}
  - {causes: [L1], has: [insufficient capacity | insufficientcapacityerror], rank: symptom}

  # Boot on Linux
  - {causes: [B1], has: [bootstrap.sh has been removed | eks nodes are now initialized by nodeadm], unless: [configured], hides: [B2]}
  - {stage: boot, has: ['/etc/eks/bootstrap.sh: no such file'], when: [notAmazonLinux]}
  - {causes: [B1], has: ['/etc/eks/bootstrap.sh: no such file'], unless: [configured, notAmazonLinux], hides: [B2], likely: true}
  - {causes: [B3], has: [is missing in cluster configuration], until: [configured]}
  - {causes: [B2], has: [could not find nodeconfig | no config in chain], until: [configured]}
  - causes: [B2]
    has:
      - >-
        failed to decode | failed to decompress | error converting yaml | multipart: | error unmarshaling | cannot unmarshal |
        is missing in ' | no kind " | yaml: | illegal base64 | malformed mime | mime: | couldn't get version/kind
      - nodeadm | nodeconfig | config provider | node.eks.aws
    not: [info]
    until: [configured]
  - {causes: [B9], has: [ec2-fips. | sts-fips. | eks-fips. | ecr-fips., $unresolved], until: [described]}
  - {causes: [B9], has: [ecr-fips., $unreachable], until: [pulled], likely: true}
  - {causes: [B4], has: [//ec2., $unreachable | $unresolved], not: [$cni], until: [described]}
  - {causes: [B4, B9], has: [retrying request ec2/describeinstances | timed out retrieving private dns name], until: [described]}
  - {causes: [B4, B9], has: [describeinstances | describe-instances | describing instance, $unreachable | $unresolved], not: [$cni, $imds], until: [described]}
  - {causes: [B6], has: [error parsing toml user data | toml data did not contain 'settings' | data is not a toml table]}
  - {causes: [B6], has: [toml parse error | error parsing toml, early-boot-config | user data | user-data]}
  - {causes: [B7], has: [error patching | when patching]}
  - {causes: [B7], has: [early-boot-config, unknown field | deserializ | invalid type]}
  - {causes: [B8], has: [failed to start bootstrap container | failed to start bootstrap-containers@], until: [kubelet]}
  - {causes: [B8], has: [bootstrap-containers@, failed with result | status=1], until: [kubelet], likely: true}
  - causes: [B5]
    has: ['cloud-final | execute cloud user | cloud-init: final', still running | start running | job is running | activating (start) | activating start | start operation timed out]
    until: [scriptsDone]
    likely: true
  - {causes: [B5], has: ['active: activating (start) '], when: [scriptsStatus], until: [scriptsDone], likely: true}
  - {causes: [B5], has: [start waiting, nodeadm-run], until: [scriptsDone], likely: true}
  - {causes: [B5], has: ["running 'modules:final'"], when: [overdue], unless: [scriptsDone, kubelet], rank: symptom}

  # Boot on Windows
  - {causes: [W4], has: [$imds, $unreachable, '.go: | kubelet'], when: [windows], hides: [W2], until: [answered]}
  - {causes: [W4], has: [$imds, $unreachable], when: [windows], hides: [W2], until: [metadata, answered]}
  - {causes: [W1], has: ['<powershell> tag was not provided | user data format: unrecognized | unrecognized user data format'], unless: [kubelet]}
  - {causes: [W3], has: [skipping task, userdata | user-data | executescript], unless: [kubelet], likely: true}
  - {causes: [W3], has: [run-once already exists | image_state_undeployable | not sysprepped | not generalized], unless: [kubelet], likely: true}
  - {causes: [W2], has: [$powershell], when: [script], unless: [kubelet], likely: true}
  - {causes: [W2], has: [script produced error output], unless: [kubelet], likely: true}
  - {causes: [W2], has: [the errors from user scripts], regex: 'scripts: *\w', unless: [kubelet], likely: true}
  - {causes: [W2], has: [cannot find any service with service name, kubelet], unless: [kubelet], likely: true}
  - {causes: [W2], file: err.tmp, unless: [kubelet], likely: true}
  - {causes: [W9], has: [ipfamily | ip family, ipv6], when: [windows], unless: [ready]}

  # The kubelet starts
  - {causes: [K1], has: ["labels specified with --node-labels | --node-labels in the 'kubernetes.io' namespace must"]}
  - {causes: [K2], has: [failed to parse kubelet flag]}
  - {causes: [K2], has: ['unknown flag: | flag provided but not defined | unknown shorthand flag', kubelet]}
  - {causes: [K3], has: [invalid node allocatable configuration]}
  - {causes: [K4], has: [running with swap on], not: [swap is on]}

  # The kubelet reaches the API server
  - {causes: [R4], has: [failed calling webhook], until: [sandbox], repeats: 1200}
  - {causes: [K7], has: ['certificate signed by unknown authority | crypto/rsa: verification error', $api | kubelet | kube-proxy], not: [$registry, $local]}
  # The file is not there until the bootstrap has run, which may be slow or may have failed.
  - {stage: kubelet, has: [unable to load client ca file, no such file | cannot find the], rank: symptom}
  - {causes: [K7], has: [unable to load root certificates | unable to load client ca file | unable to parse bytes as pem]}
  - {causes: [K6], has: [$unresolved, $api], not: [$registry, $imds, $local, $cni]}
  - {causes: [K6], has: ['x509: certificate is valid for', $api], likely: true}
  - {causes: [K5], has: [$unreachable, $api, 'dial tcp | https://'], not: [$registry, $imds, $local, $cni, //127.0.0.1 | //localhost]}

  # The API server accepts the node
  - {causes: [A9], has: [failed to verify token]}
  - {causes: [A9], has: [kops-controller returned status code 40 | bootstrap returned status code 40]}
  - {causes: [A5], has: [regiondisabledexception | sts is not activated in this region]}
  - {causes: [A2], has: [rolearn, 'arn:aws'], regex: 'rolearn\W+arn:aws[^:]*:iam::\d+:(instance-profile/|role/[^\s"\\/]+/)', when: [answered], likely: true}
  - {causes: [A1, A2, A3], has: [identity is not mapped | arn is not mapped]}
  - {causes: [A7], has: ['node "" not found | nodes "" not found | user "system:node:" | node "" is not allowed | empty private dns name']}
  - {causes: [A6], has: [is not allowed to modify node | cannot modify node]}
  - {causes: [A8], has: [could not determine node from user], likely: true}
  - {causes: [A6], has: [can only access node lease with the same name | can only access csinode with the same name], likely: true}
  - causes: [A1, A2, A3, A4, A5]
    has: [unauthorized | asked for the client to provide credentials, $kubelet]
    not: [$registry, $imds, $denied, $cni]
  - {causes: [W6], has: [is forbidden, 'endpointslices | resource "endpoints"', 'system:node:'], until: [proxying], repeats: 180}
  - {causes: [A8], has: [is forbidden, 'resource "nodes" | resource "leases" | resource "csinodes"', 'user "'], not: ['user "system:node: | user "system:serviceaccount: | system:anonymous'], likely: true}
  - {causes: [A8], has: [pending, kubelet-serving | csr-], not: [approved], until: [certified], likely: true}
  - {causes: [A8], has: ['tls: internal error | no serving certificate available'], until: [certified], repeats: 90, rank: symptom}

  # The node becomes Ready and runs pods
  # The pause image is pulled without credentials, so a registry refuses it also when only the cached copy is missing.
  - {causes: [R2, R3], has: ['sandbox image | /pause:', no basic auth credentials | 401 unauthorized | 403 forbidden | pull access denied], until: [sandbox], repeats: 360}
  - {causes: [R2], has: [no basic auth credentials], until: [pulled], repeats: 360}
  - {causes: [R2], has: [403 forbidden | 401 unauthorized | authorization failed | pull access denied, .dkr.ecr.], until: [pulled], repeats: 360}
  - {causes: [R2], has: [403 forbidden | 401 unauthorized, $registry], until: [pulled], repeats: 360, rank: symptom}
  - {causes: [R3], has: [failed to get sandbox image | failed to pull image "localhost/kubernetes/pause], until: [sandbox], repeats: 90, likely: true}
  - {causes: [W7], has: [vpc.amazonaws.com/privateipv4address, does not have label | insufficient | missing | failed], until: [sandbox], repeats: 90}
  - {causes: [R7], has: [failed to assign an ip address | no available ip addresses | no available ip/prefix], until: [sandbox], repeats: 90}
  - {causes: [R6], has: [resourcenotregistered | was requested but not registered], until: [initialized]}
  - {causes: [R5], has: [startuptaintsexist], until: [initialized]}
  - {causes: [R5], has: [startuptaint, still exists], until: [initialized]}
  - {causes: [R5], has: [knownephemeraltaintsexist], not: [node.kubernetes.io/not-ready | node.kubernetes.io/unreachable], until: [initialized]}
  - {causes: [R1], has: ['panic: | initialization failure | failed to wait for ipam', $cni | ipam], likely: true}
  - {causes: [R1], has: [retrying waiting for ipam], last: 3, rank: symptom}
  - causes: [R1]
    has: [cni plugin not initialized | cni config uninitialized | networkpluginnotready]
    repeats: 60
    rank: symptom

  # Failures with no known cause
  - {stage: launch, has: [server.internalerror | launchfailed | with fleet error | client.volumelimitexceeded]}
  - {stage: launch, has: [launching nodeclaim | runinstances | createfleet, error | failed], not: [$cni]}
  - {stage: boot, has: [kernel panic | emergency mode | unable to mount root fs | no bootable device]}
  - {stage: boot, has: [command failed, nodeadm | cli/main.go]}
  - stage: kubelet
    has: ['failed to run kubelet | failed to start containermanager | "command failed" | failed to load kubelet config | failed to validate kubelet']
  - {stage: kubelet, has: ['panic: | fatal error: | level=fatal | segfault', kubelet | containerd]}
  - {stage: boot, has: [$unit, $bootstrap], not: ['.go:'], until: [kubelet], rank: symptom}
  - {stage: kubelet, has: [$unit, kubelet | containerd], not: ['.go: | level='], rank: symptom}
  - stage: boot
    has: ['failed to run module scripts | exited with error on line | dependency failed for | [failed] | status check impaired']
    not: [motd]
    until: [kubelet]
    rank: symptom
  - {stage: boot, has: ['error running task | not ready: kops-controller'], until: [nodeupDone], rank: symptom}
  - stage: kubelet
    has: [no space left on device | out of memory | not enough space on the disk | read-only file system | exec format error]
    unless: [ready]
    rank: symptom
  - {stage: kubelet, has: ['.go:'], regex: 'F\d{4} \d\d:\d\d', rank: symptom}
  - {stage: identity, has: ['unable to register node | getting credentials: | error getting node'], rank: symptom}
  - {stage: identity, has: [is forbidden, $kubelet], unless: [registered], rank: symptom}
  - {stage: readiness, has: [create pod sandbox | create sandbox for pod, failed], unless: [ready], until: [sandbox], rank: hint}
  - {stage: boot, has: ['fatal | panic: | traceback (most recent'], until: [kubelet], rank: hint}
  - stage: readiness
    has: ['.go:']
    regex: 'E\d{4} \d\d:\d\d'
    not: [container runtime status check may not | pleg has yet]
    unless: [ready]
    repeats: 60
    rank: hint
  # Healthy logs have such words too, but seldom end on them.
  - stage: boot
    has: ['error | failed | failure | denied | exception | timed out | start job is running | command not found | no such file']
    not: [error file | errorfile | error=nil | error=<nil> | 0 failed | failed=0]
    until: [booted]
    last: 3
    rank: hint
