package daemon

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
)

// On a new cluster the DNS pods start after the proxy. So while the cluster domain is unconfirmed, it is checked again
// soon, and then less and less often.
const (
	firstDomainCheck   = 250 * time.Millisecond
	slowestDomainCheck = 10 * time.Second
	settledDomainCheck = 5 * time.Minute
)

// watchDomain keeps testing the cluster domain, and reports each change.
func (d *daemon) watchDomain(ctx context.Context) {
	for wait := firstDomainCheck; d.config.DNS.On(); {
		domain := d.data.Load().relay.CheckDomain(ctx)
		if before := d.domain.Swap(&domain); *before != domain {
			d.reportDomain(domain)
		}
		if domain.State == contract.DomainConfirmed || domain.State == contract.DomainLearned {
			wait = settledDomainCheck
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
		wait = min(wait+wait/4, slowestDomainCheck)
	}
}

func (d *daemon) reportDomain(domain contract.Domain) {
	if problem := d.domainProblem(domain); problem != "" {
		d.warn("ClusterDomainAbsent", problem)
		return
	}
	d.log.Info("checked the cluster domain", "domain", domain.Name, "state", domain.State)
}

func (d *daemon) domainProblem(domain contract.Domain) string {
	if domain.State != contract.DomainAbsent || !d.config.DNS.Mode.On() {
		return ""
	}
	return fmt.Sprintf("DNS retries are off, because the cluster's DNS does not have kubernetes.default.svc.%s: "+
		"set --cluster-domain, or clusterDomain in the chart, to the cluster's domain", domain.Name)
}

func (d *daemon) dnsStatus() admin.DNS {
	config, domain := d.config.DNS, *d.domain.Load()
	config.ClusterDomain = domain.Name
	return admin.DNS{
		Mode: string(config.Mode), DefaultNamespace: config.DefaultNamespace,
		Suffixes: append([]string{"NS.svc." + domain.Name}, config.Suffixes("")...),
		Cache:    config.Cache, Domain: domain.Name, DomainState: domain.State, Problem: d.domainProblem(domain),
	}
}

func (d *daemon) explainName(
	ctx context.Context, client netip.Addr, name string, qtype uint16,
) (contract.NameExplanation, error) {
	data := d.data.Load()
	if data == nil {
		return contract.NameExplanation{}, errors.New("the daemon has no data plane yet")
	}
	return data.relay.ExplainName(ctx, client, name, qtype)
}
