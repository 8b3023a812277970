package dns

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

const (
	// askTimeout is how long the daemon waits for the reply to a question of its own.
	askTimeout = time.Second
	// maxServersAsked bounds the endpoints that the daemon tries for one such question.
	maxServersAsked = 4
	// apiServerName exists under every cluster's domain, so resolving it confirms a domain.
	apiServerName = "kubernetes.default.svc."
)

// nameServer is a ready UDP endpoint of a DNS Service.
type nameServer struct {
	endpoint netip.AddrPort
	service  model.ServiceName
	// clusterIP is the Service's, whose reverse name shows the cluster domain.
	clusterIP netip.Addr
}

// listServers puts the cluster's own DNS first.
func (c *cache) listServers() []nameServer {
	c.mu.Lock()
	defer c.mu.Unlock()
	var found []nameServer
	for name, service := range c.directory.services {
		for i := range service.Ports {
			if port := &service.Ports[i]; port.DNS && port.Key.Protocol == model.UDP {
				for _, endpoint := range port.Members(model.ClusterSet) {
					found = append(found, nameServer{endpoint, name, clusterAddr(port).Addr()})
				}
			}
		}
	}
	rank := func(s nameServer) int {
		return -slices.Index([]string{"kube-system/coredns", "kube-system/kube-dns"}, s.service.String())
	}
	slices.SortFunc(found, func(a, b nameServer) int { return cmp.Or(rank(a)-rank(b), a.endpoint.Compare(b.endpoint)) })
	return found[:min(len(found), maxServersAsked)]
}

// ask returns nil if no reply comes.
func (s nameServer) ask(ctx context.Context, name string, qtype uint16) *dns.Msg {
	client, query := dns.Client{Timeout: askTimeout}, new(dns.Msg).SetQuestion(name, qtype)
	reply, _, err := client.ExchangeContext(ctx, query.SetEdns0(maxQuerySize, false), s.endpoint.String())
	if err != nil {
		return nil
	}
	return reply
}

func hasRcode(reply *dns.Msg, rcodes ...int) bool {
	return reply != nil && slices.Contains(rcodes, reply.Rcode)
}

// CheckDomain implements contract.Names. If no server gives a conclusive answer, the previous result stands.
func (r *Resolver) CheckDomain(ctx context.Context) contract.Domain {
	found := r.view.Load().domain
	for _, s := range r.cache.listServers() {
		domain := s.findDomain(ctx, r.config)
		if domain.State != contract.DomainUnconfirmed {
			found = domain
		}
		if domain.State == contract.DomainConfirmed || domain.State == contract.DomainLearned {
			break
		}
	}
	r.setDomain(found)
	return found
}

func (s nameServer) findDomain(ctx context.Context, config contract.DNSConfig) contract.Domain {
	domain := contract.Domain{Name: config.ClusterDomain, State: contract.DomainUnconfirmed}
	forward := s.ask(ctx, apiServerName+domain.Name+".", dns.TypeA)
	if hasRcode(forward, dns.RcodeSuccess) {
		domain.State = contract.DomainConfirmed
		return domain
	}
	reverseName, _ := dns.ReverseAddr(s.clusterIP.String()) // The address is valid.
	reverse := s.ask(ctx, reverseName, dns.TypePTR)
	other := s.domainIn(reverse)
	mayLearn := other != "" && other != domain.Name && !config.DomainGiven
	if mayLearn && hasRcode(s.ask(ctx, apiServerName+other+".", dns.TypeA), dns.RcodeSuccess) {
		return contract.Domain{Name: other, State: contract.DomainLearned}
	}
	// A server forwards questions for a domain that it does not serve, and may never get an answer. So the domain is
	// also absent if the server answers the reverse query, and that answer does not name the domain.
	isAlive := hasRcode(reverse, dns.RcodeSuccess, dns.RcodeNameError)
	if hasRcode(forward, dns.RcodeNameError) || isAlive && other != domain.Name {
		domain.State = contract.DomainAbsent
	}
	return domain
}

// domainIn reads the cluster domain from the reverse name of the Service's own address, or returns "".
func (s nameServer) domainIn(reverse *dns.Msg) string {
	if reverse == nil {
		return ""
	}
	for _, record := range reverse.Answer {
		target := strings.TrimSuffix(strings.ToLower(dataOf(record)), ".")
		domain, found := strings.CutPrefix(target, s.service.Name+"."+s.service.Namespace+".svc.")
		if found && contract.CheckDomain(apiServerName+domain) == nil {
			return domain
		}
	}
	return ""
}

func (r *Resolver) setDomain(domain contract.Domain) {
	r.mu.Lock()
	defer r.mu.Unlock()
	old := r.view.Load()
	if domain == old.domain {
		return
	}
	r.view.Store(newView(r.config, domain, old.clients))
	// Cached answers were judged under the old domain, which decides which names are a Service's. And while the domain
	// was absent retries were off, so eBPF may hold NXDOMAIN answers that must now reach the relay to start one.
	if domain.Name != old.domain.Name || old.domain.State == contract.DomainAbsent {
		r.cache.clear()
	}
}
