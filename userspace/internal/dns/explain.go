package dns

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

// explanation is one lookup on an operator's behalf.
type explanation struct {
	*Resolver
	client      netip.Addr
	qtype       uint16
	nameServers []nameServer
	steps       []contract.NameStep
}

// ExplainName implements contract.Names.
func (r *Resolver) ExplainName(
	ctx context.Context, client netip.Addr, about string, qtype uint16,
) (contract.NameExplanation, error) {
	e := &explanation{Resolver: r, client: client, qtype: qtype, nameServers: r.cache.listServers()}
	if err := contract.CheckDomain(about); err != nil {
		return contract.NameExplanation{}, fmt.Errorf("%q is not a DNS name: %w", about, err)
	}
	if len(e.nameServers) == 0 {
		return contract.NameExplanation{},
			errors.New("no DNS Service that sluice handles has a ready endpoint (see `sluice status`)")
	}
	v := r.view.Load()
	pod, known := v.clients[client]
	for _, candidate := range r.ownWalk(pod, v.domain.Name, about) {
		step := e.look(ctx, candidate, false)
		if step.Rcode == dns.RcodeToString[dns.RcodeNameError] && candidate == dns.Fqdn(about) && !e.hasSearched() {
			step = e.retry(ctx, v, step)
		}
		if len(step.Records) > 0 {
			break
		}
	}
	found := contract.NameExplanation{Steps: e.steps}
	if known {
		found.Pod = pod.Namespace + "/" + pod.Name
	}
	return found, nil
}

// ownWalk lists the names that a pod's resolver asks for, in order. An unknown client is taken to have no search list.
func (r *Resolver) ownWalk(pod model.DNSClient, domain, about string) []string {
	if dns.IsFqdn(about) {
		return []string{about}
	}
	suffixes := contract.CleanSuffixes(pod.Searches)
	if config := r.config; pod.ClusterSearch {
		config.ClusterDomain = domain
		suffixes = config.Suffixes(pod.Namespace, pod.Searches...)
	}
	var names []string
	for _, suffix := range suffixes {
		if joined := about + "." + suffix; contract.CheckDomain(joined) == nil {
			names = append(names, joined+".")
		}
	}
	if strings.Count(about, ".") >= pod.Ndots {
		return slices.Insert(names, 0, about+".")
	}
	return append(names, about+".")
}

func (e *explanation) hasSearched() bool { return len(e.steps) > 1 }

// retry follows the walk that sluice would make after the NXDOMAIN in denial, and returns its last step.
func (e *explanation) retry(ctx context.Context, v *view, denial contract.NameStep) contract.NameStep {
	packed, _ := new(dns.Msg).SetQuestion(denial.Name, e.qtype).Pack() // The name has been checked.
	asked, _ := parseMessage(packed)
	base, _ := asked.name().cut(root)
	step := denial
	for _, suffix := range v.searchListOf(e.client).retrySuffixes(asked) {
		if candidate, fits := base.join(suffix); fits && !e.servers.isSilentFor(suffix, time.Now()) {
			step = e.look(ctx, candidate.String(), true)
			if step.Rcode != denial.Rcode {
				break
			}
		}
	}
	return step
}

// look adds the step for one question.
func (e *explanation) look(ctx context.Context, candidate string, retry bool) contract.NameStep {
	step := contract.NameStep{Name: candidate, Retry: retry, Rcode: "no reply", Records: []string{}}
	reply := e.cache.peek(e.client, toName(strings.TrimSuffix(candidate, ".")), e.qtype, &step)
	for i := 0; reply == nil && i < len(e.nameServers); i++ {
		step.Source, step.Server = contract.FromServer, e.nameServers[i].endpoint.String()
		// The next question goes first to the server that has answered this one.
		reply = e.nameServers[i].ask(ctx, candidate, e.qtype)
		if reply != nil {
			e.nameServers[0], e.nameServers[i] = e.nameServers[i], e.nameServers[0]
		}
	}
	if reply != nil {
		step.Rcode = dns.RcodeToString[reply.Rcode]
		for _, record := range reply.Answer {
			step.Records = append(step.Records, strings.ReplaceAll(record.String(), "\t", " "))
		}
	}
	e.steps = append(e.steps, step)
	return step
}

// peek returns any cached reply that the client has for the question, and notes in the step where it lies.
func (c *cache) peek(client netip.Addr, about name, qtype uint16, step *contract.NameStep) *dns.Msg {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	for id, a := range c.askers {
		if id.Client != client {
			continue
		}
		for key, e := range a.entries {
			question, _ := parseMessage([]byte(key))
			if !e.serves(now) || question.qtype() != qtype || !question.name().equal(about) {
				continue
			}
			step.Source = contract.FromRelayCache
			if e.inKernel {
				step.Source = contract.FromKernelCache
			}
			step.CachedSeconds = int((e.Expires().Sub(now) + time.Second - 1) / time.Second)
			if reply := decode(e.AppendReply(nil, question.bytes, now)); reply != nil {
				return reply.msg
			}
		}
	}
	return nil
}
