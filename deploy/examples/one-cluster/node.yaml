apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dasgd-n0
  labels:
    app.kubernetes.io/name: dasgd
    app.kubernetes.io/instance: dasgd-n0
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: 5Gi
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: dasgd-n0
  labels:
    app.kubernetes.io/name: dasgd
    app.kubernetes.io/instance: dasgd-n0
binaryData:
  file-0: cGVlcnM6Ci0gaWQ6IG4wCiAgYWRkcmVzczogZGFzZ2QtbjA6NTAwNTEKLSBpZDogbjEKICBhZGRyZXNzOiBkYXNnZC1uMTo1MDA1MQotIGlkOiBuMgogIGFkZHJlc3M6IGRhc2dkLW4yOjUwMDUxCmdyYXBoOgogIG5hbWU6IHJpbmcKbW9kZWw6CiAgbmFtZTogY25uCmRhdGE6CiAgbmFtZTogZGlnaXRzCm5ldHdvcms6CiAgY2VydHM6IC4uL2NlcnRzCg==
---
apiVersion: v1
kind: Service
metadata:
  name: dasgd-n0
  labels:
    app.kubernetes.io/name: dasgd
    app.kubernetes.io/instance: dasgd-n0
spec:
  selector:
    app.kubernetes.io/name: dasgd
    app.kubernetes.io/instance: dasgd-n0
  publishNotReadyAddresses: true
  ports:
  - name: grpc
    port: 50051
    targetPort: grpc
---
apiVersion: batch/v1
kind: Job
metadata:
  name: dasgd-n0
  labels:
    app.kubernetes.io/name: dasgd
    app.kubernetes.io/instance: dasgd-n0
spec:
  backoffLimit: 1000
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: FailJob
      onExitCodes:
        operator: In
        values:
        - 2
        - 4
        - 5
  template:
    metadata:
      labels:
        app.kubernetes.io/name: dasgd
        app.kubernetes.io/instance: dasgd-n0
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: dasgd
        image: dasgd-node:cpu
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        command:
        - dasgd
        - node
        - topology.yaml
        - --id=n0
        - --out=../runs
        - --health=0.0.0.0:9470
        workingDir: /srv/dasgd/n0/task
        env:
        - name: HOME
          value: /srv/dasgd/n0/runs
        - name: USER
          value: dasgd
        - name: XDG_STATE_HOME
          value: /srv/dasgd/n0/state
        ports:
        - name: health
          containerPort: 9470
        - name: grpc
          containerPort: 50051
        startupProbe:
          httpGet:
            path: /healthz
            port: health
          timeoutSeconds: 5
          failureThreshold: 30
        livenessProbe:
          httpGet:
            path: /healthz
            port: health
          timeoutSeconds: 5
          failureThreshold: 12
        readinessProbe:
          httpGet:
            path: /readyz
            port: health
          timeoutSeconds: 5
          failureThreshold: 3
        resources:
          requests:
            cpu: 500m
            memory: 1Gi
        volumeMounts:
        - name: task
          mountPath: /srv/dasgd/n0/task
          readOnly: true
        - name: certs
          mountPath: /srv/dasgd/n0/certs
          readOnly: true
        - name: runs
          mountPath: /srv/dasgd/n0/runs
          readOnly: false
        - name: state
          mountPath: /srv/dasgd/n0/state
          readOnly: false
        - name: tmp
          mountPath: /tmp
          readOnly: false
      volumes:
      - name: task
        configMap:
          name: dasgd-n0
          items:
          - key: file-0
            path: topology.yaml
      - name: certs
        secret:
          secretName: dasgd-n0
          defaultMode: 288
      - name: runs
        persistentVolumeClaim:
          claimName: dasgd-n0
      - name: state
        persistentVolumeClaim:
          claimName: dasgd-n0.state
      - name: tmp
        emptyDir: {}
