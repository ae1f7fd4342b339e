//! The fields of the kubelet's and kube-proxy's documents, up to the newest known release. One that
//! is not here only warns and is passed on, since a later release may have it.

use super::document::Field;
use super::schema::nearest;
use crate::Problem;

/// Space-separated dotted paths. Fields below one of `others` are not checked.
pub(super) struct Fields {
    booleans: &'static str,
    numbers: &'static str,
    others: &'static str,
}

pub(super) const KUBELET: Fields = Fields {
    booleans: "
        authentication.anonymous.enabled authentication.webhook.enabled cgroupsPerQOS cpuCFSQuota
        enableContentionProfiling enableControllerAttachDetach enableDebugFlagsHandler
        enableDebuggingHandlers enableProfilingHandler enableServer enableSystemLogHandler
        enableSystemLogQuery failCgroupV1 failSwapOn kernelMemcgNotification
        localStorageCapacityIsolation makeIPTablesUtilChains mergeDefaultEvictionSettings
        protectKernelDefaults registerNode rotateCertificates runOnce seccompDefault
        serializeImagePulls serverTLSBootstrap singleProcessOOMKill",
    numbers: "
        containerLogMaxFiles containerLogMaxWorkers eventBurst eventRecordQPS
        evictionMaxPodGracePeriod healthzPort imageGCHighThresholdPercent
        imageGCLowThresholdPercent iptablesDropBit iptablesMasqueradeBit kubeAPIBurst kubeAPIQPS
        maxOpenFiles maxParallelImagePulls maxPods memoryThrottlingFactor nodeLeaseDurationSeconds
        nodeStatusMaxImages oomScoreAdj podPidsLimit podsPerCore port readOnlyPort registryBurst
        registryPullQPS userNamespaces.idsPerPod",
    others: "
        address allowedUnsafeSysctls apiVersion authentication.webhook.cacheTTL
        authentication.x509.clientCAFile authorization.mode
        authorization.webhook.cacheAuthorizedTTL authorization.webhook.cacheUnauthorizedTTL
        cgroupDriver cgroupRoot clusterDNS clusterDomain configMapAndSecretChangeDetectionStrategy
        containerLogMaxSize containerLogMonitorInterval containerRuntimeEndpoint contentType
        cpuCFSQuotaPeriod cpuManagerPolicy cpuManagerPolicyOptions cpuManagerReconcilePeriod
        crashLoopBackOff.maxContainerRestartPeriod enforceNodeAllocatable evictionHard
        evictionMinimumReclaim evictionPressureTransitionPeriod evictionSoft
        evictionSoftGracePeriod featureGates fileCheckFrequency hairpinMode healthzBindAddress
        httpCheckFrequency imageMaximumGCAge imageMinimumGCAge
        imagePullCredentialsVerificationPolicy imageServiceEndpoint kind kubeReserved
        kubeReservedCgroup kubeletCgroups logging memoryManagerPolicy memoryReservationPolicy
        memorySwap.swapBehavior nodeStatusReportFrequency nodeStatusUpdateFrequency podCIDR
        podLogsDir preloadedImagesVerificationAllowlist providerID qosReserved registerWithTaints
        reservedMemory reservedSystemCPUs resolvConf runtimeRequestTimeout
        showHiddenMetricsForVersion shutdownGracePeriod shutdownGracePeriodByPodPriority
        shutdownGracePeriodCriticalPods staticPodPath staticPodURL staticPodURLHeader
        streamingConnectionIdleTimeout syncFrequency systemCgroups systemReserved
        systemReservedCgroup tlsCertFile tlsCipherSuites tlsCurvePreferences tlsMinVersion
        tlsPrivateKeyFile topologyManagerPolicy topologyManagerPolicyOptions topologyManagerScope
        tracing volumePluginDir volumeStatsAggPeriod",
};

pub(super) const PROXY: Fields = Fields {
    booleans: "
        bindAddressHardFail conntrack.tcpBeLiberal enableProfiling iptables.localhostNodePorts
        iptables.masqueradeAll ipvs.strictARP nftables.masqueradeAll windowsRunAsService
        winkernel.enableDSR winkernel.forwardHealthCheckVip",
    numbers: "
        clientConnection.burst clientConnection.qps conntrack.maxPerCore conntrack.min
        iptables.masqueradeBit nftables.masqueradeBit oomScoreAdj",
    others: "
        apiVersion bindAddress clientConnection.acceptContentTypes clientConnection.contentType
        clientConnection.kubeconfig clusterCIDR configSyncPeriod conntrack.tcpCloseWaitTimeout
        conntrack.tcpEstablishedTimeout conntrack.udpStreamTimeout conntrack.udpTimeout
        detectLocal.bridgeInterface detectLocal.interfaceNamePrefix detectLocalMode featureGates
        healthzBindAddress hostnameOverride iptables.minSyncPeriod iptables.syncPeriod
        ipvs.excludeCIDRs ipvs.minSyncPeriod ipvs.scheduler ipvs.syncPeriod ipvs.tcpFinTimeout
        ipvs.tcpTimeout ipvs.udpTimeout kind logging metricsBindAddress mode nftables.minSyncPeriod
        nftables.syncPeriod nodePortAddresses portRange showHiddenMetricsForVersion
        winkernel.networkName winkernel.rootHnsEndpointName winkernel.sourceVip",
};

impl Fields {
    /// Fails on a value of a type that would keep the component from starting.
    pub fn check(&self, root: &Field, warnings: &mut Vec<String>) -> Result<(), Problem> {
        self.check_below("", root, warnings)
    }

    fn check_below(
        &self,
        prefix: &str,
        object: &Field,
        warnings: &mut Vec<String>,
    ) -> Result<(), Problem> {
        let all = [self.booleans, self.numbers, self.others].map(str::split_whitespace);
        let below =
            Vec::from_iter(all.into_iter().flatten().filter_map(|it| it.strip_prefix(prefix)));
        let names = || below.iter().filter_map(|path| path.split('.').next());
        for (key, field) in object.entries() {
            let path = format!("{prefix}{key}");
            let is_in = |list: &str| field.is_set() && list.split_whitespace().any(|it| it == path);
            if !names().any(|name| name == key) {
                let hint = nearest(key, names()).map(|name| format!("; did you mean {name}?"));
                let text = format!("unknown field, passed on as it is{}", hint.unwrap_or_default());
                warnings.push(field.problem(text).summary);
            } else if is_in(self.booleans) && !field.value.is_boolean() {
                return Err(field.problem("must be true or false, without quotes"));
            } else if is_in(self.numbers) && !field.value.is_number() {
                return Err(field.problem("must be a number, without quotes"));
            } else if !below.contains(&key) {
                self.check_below(&format!("{path}."), &field, warnings)?;
            }
        }
        Ok(())
    }
}
