# Chart values for kOps, beside those of `joiner infra render --format helm-values`.

# kOps's Karpenter addon brings the CRDs, and makes a static pool of each instance group with a minSize.
crds:
  nodes: false
settings:
  featureGates:
    staticCapacity: true

# The controller runs on the control plane, which exists before any node of its own does.
nodeSelector:
  node-role.kubernetes.io/control-plane: ""
tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}
# Raise it to 2 if the control plane has several machines.
replicas: 1
# CoreDNS may be waiting for a node.
dnsPolicy: Default

agent:
  joiner:
    traces: {platform: k8s}

# IRSA without the pod identity webhook, which kOps does not run by default. The audience is the only one that kOps
# registers with IAM.
controller:
  env:
    - {name: AWS_ROLE_ARN, value: ROLE_ARN_HERE}
    - {name: AWS_WEB_IDENTITY_TOKEN_FILE, value: /var/run/secrets/amazonaws.com/token}
  extraVolumeMounts:
    - {name: aws-token, mountPath: /var/run/secrets/amazonaws.com, readOnly: true}
extraVolumes:
  - name: aws-token
    projected:
      sources:
        - serviceAccountToken: {audience: amazonaws.com, expirationSeconds: 86400, path: token}
